# The C interface, from a C program. test_c_api.py runs it on each device.
pumice_program(c_api_test c_api_test.c)
target_link_libraries(c_api_test PRIVATE pumice Threads::Threads)
target_compile_options(c_api_test PRIVATE -pedantic-errors)
set_target_properties(c_api_test PROPERTIES C_STANDARD 99)
