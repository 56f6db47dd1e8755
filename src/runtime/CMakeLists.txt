pumice_layer(runtime pumice_formats pumice_passes pumice_plan pumice_hal pumice_cpu pumice_gpu third_party::xxhash
             third_party::json)
set_source_files_properties(disk_cache.cpp PROPERTIES COMPILE_DEFINITIONS PUMICE_VERSION="${PROJECT_VERSION}")
set_source_files_properties(content_hash.cpp PROPERTIES COMPILE_OPTIONS -O3 SKIP_PRECOMPILE_HEADERS ON)

# The library that the command and the bindings share. It is never unloaded, as exit handlers point into it.
add_library(pumice SHARED $<TARGET_OBJECTS:pumice_runtime>)
target_link_libraries(pumice PRIVATE pumice_runtime)
target_include_directories(pumice PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_compile_features(pumice INTERFACE cxx_std_20)
target_link_options(pumice PRIVATE LINKER:-z,nodelete LINKER:--no-undefined
                    LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map)
set_target_properties(pumice PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/python/pumice)
