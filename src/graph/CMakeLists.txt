pumice_layer(graph pumice_base third_party::fast_float)
set_source_files_properties(block_types.cpp PROPERTIES COMPILE_OPTIONS -O3 SKIP_PRECOMPILE_HEADERS ON)

# The Python bindings call the builder and the composites, so the library exports this whole layer.
set_target_properties(pumice_graph PROPERTIES CXX_VISIBILITY_PRESET default)
target_compile_options(pumice_graph PRIVATE $<$<PLATFORM_ID:Linux>:-fno-semantic-interposition>)
