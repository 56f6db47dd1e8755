pumice_layer(plan pumice_graph)
set_source_files_properties(quantized_rows.cpp relayout.cpp PROPERTIES COMPILE_OPTIONS -O3 SKIP_PRECOMPILE_HEADERS ON)
