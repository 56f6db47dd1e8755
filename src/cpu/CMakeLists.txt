pumice_layer(cpu pumice_plan pumice_hal third_party::highway)
# Nothing here reads errno, and a multiply and add fuse only where the code says so.
target_compile_options(pumice_cpu PRIVATE $<$<CONFIG:Release>:-O2> -fno-math-errno -ffp-contract=off)
