// Marks what the shared library exports.
#pragma once

#define PUMICE_API __attribute__((visibility("default")))
