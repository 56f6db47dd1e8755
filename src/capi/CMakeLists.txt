pumice_layer(capi pumice_diagnostics pumice_generate)
set_source_files_properties(status.cpp PROPERTIES COMPILE_DEFINITIONS PUMICE_VERSION="${PROJECT_VERSION}")

# The library that the command and the bindings share. It is never unloaded, as exit handlers point into it.
add_library(pumice SHARED $<TARGET_OBJECTS:pumice_capi>)
target_link_libraries(pumice PRIVATE pumice_capi)
foreach(layer IN ITEMS graph compile execute model generate diagnostics pjrt) # whole, for what only its callers use
  target_sources(pumice PRIVATE $<TARGET_OBJECTS:pumice_${layer}>)
endforeach()
target_include_directories(pumice PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_compile_features(pumice INTERFACE cxx_std_20)
pumice_limit_exports(pumice)
# macOS never unloads a library with thread-local data, and on Windows the library pins itself.
target_link_options(pumice PRIVATE $<$<PLATFORM_ID:Linux>:LINKER:-z,nodelete>)
set_target_properties(pumice PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/python/pumice)
