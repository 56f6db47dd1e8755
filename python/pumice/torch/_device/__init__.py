"""The device "pumice": operators are recorded, and compiled and run when a value is needed."""
