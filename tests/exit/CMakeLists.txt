# The programs that matrix.py runs. They use the shared library, as users' programs do.
pumice_program(exit_scenarios scenarios.cpp)
target_link_libraries(exit_scenarios PRIVATE pumice Threads::Threads)
add_library(exit_plugin MODULE plugin.cpp)
target_link_libraries(exit_plugin PRIVATE pumice Threads::Threads)
target_link_options(exit_plugin PRIVATE
                    $<$<PLATFORM_ID:Linux>:LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/plugin.map>)
pumice_program(exit_plugin_host plugin_host.cpp)
target_link_libraries(exit_plugin_host PRIVATE ${CMAKE_DL_LIBS} Threads::Threads)
set_target_properties(
  exit_scenarios exit_plugin exit_plugin_host
  PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY} COMPILE_OPTIONS -O0 BUILD_RPATH_USE_ORIGIN ON)
if(PUMICE_BUILD_PYTHON)
  add_custom_target(exit_matrix)
  add_dependencies(exit_matrix exit_scenarios exit_plugin exit_plugin_host crash_stack test_models pumice_python)
endif()
