pumice_layer(compile pumice_passes pumice_plan pumice_hal pumice_cpu pumice_gpu third_party::xxhash)
set_source_files_properties(disk_cache.cpp PROPERTIES COMPILE_DEFINITIONS PUMICE_VERSION="${PROJECT_VERSION}")
set_source_files_properties(content_hash.cpp PROPERTIES COMPILE_OPTIONS -O3 SKIP_PRECOMPILE_HEADERS ON)
