pumice_layer(capi pumice_runtime)
set_source_files_properties(status.cpp PROPERTIES COMPILE_DEFINITIONS PUMICE_VERSION="${PROJECT_VERSION}")
target_sources(pumice PRIVATE $<TARGET_OBJECTS:pumice_capi>)
