file(GLOB sources CONFIGURE_DEPENDS *.cpp)
pumice_program(pumice_cli ${sources})
# The shared library comes first, so that only what it does not export is taken from the static layers.
# The decoders' own headers come before the other folders, which in a cross build hold those of this machine's decoders.
target_link_libraries(pumice_cli PRIVATE pumice third_party::miniz third_party::jpeg third_party::png
                                         third_party::sndfile pumice_formats third_party::cli11 third_party::json)
# Otherwise the shared library would call some of those copies, which have state of their own.
target_link_options(pumice_cli PRIVATE $<$<PLATFORM_ID:Linux>:LINKER:--exclude-libs,ALL>)
target_compile_definitions(pumice_cli PRIVATE PUMICE_VERSION="${PROJECT_VERSION}")
set_source_files_properties(main.cpp PROPERTIES COMPILE_OPTIONS -O0) # halves the time that CLI11 takes to compile
set_target_properties(pumice_cli PROPERTIES OUTPUT_NAME pumice RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin
                                            ARCHIVE_OUTPUT_NAME pumice_cli)
