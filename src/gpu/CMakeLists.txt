pumice_layer(gpu pumice_plan pumice_hal third_party::spirv)
set_source_files_properties(code_order.cpp PROPERTIES COMPILE_OPTIONS -O3 SKIP_PRECOMPILE_HEADERS ON)
