file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(pumice_cli ${sources})
# The shared library comes first, so that only what it does not export is taken from the static layers.
target_link_libraries(pumice_cli PRIVATE pumice pumice_formats third_party::cli11 third_party::json third_party::miniz
                                         third_party::jpeg third_party::png third_party::sndfile)
# Otherwise the shared library would call some of those copies, which have state of their own.
target_link_options(pumice_cli PRIVATE LINKER:--exclude-libs,ALL)
target_compile_definitions(pumice_cli PRIVATE PUMICE_VERSION="${PROJECT_VERSION}")
set_source_files_properties(main.cpp PROPERTIES COMPILE_OPTIONS -O0) # halves the time that CLI11 takes to compile
set_target_properties(
  pumice_cli PROPERTIES OUTPUT_NAME pumice RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin
                        BUILD_RPATH_USE_ORIGIN ON)
