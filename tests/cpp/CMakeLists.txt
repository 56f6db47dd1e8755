find_package(GTest REQUIRED)

# One program for each folder here, named after the layer that it tests and linked with that layer.
file(GLOB folders CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *)
list(REMOVE_ITEM folders CMakeLists.txt environment.hpp)
foreach(layer IN LISTS folders)
  file(GLOB sources CONFIGURE_DEPENDS ${layer}/*.cpp)
  pumice_program(${layer}_test ${sources})
  target_compile_options(${layer}_test PRIVATE -O0)
  target_link_libraries(${layer}_test PRIVATE GTest::gtest_main pumice_${layer})
  pumice_precompile(${layer}_test tests <gtest/gtest.h>)
  # GoogleTest may have been built against a newer C++ runtime, which it brings along.
  target_link_options(${layer}_test PRIVATE $<$<PLATFORM_ID:Linux>:LINKER:--allow-shlib-undefined>)
endforeach()
target_compile_definitions(model_test PRIVATE PUMICE_TEST_MODELS="${PROJECT_BINARY_DIR}/tests/models")
add_dependencies(model_test test_models)
target_compile_definitions(formats_test PRIVATE PUMICE_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
target_compile_definitions(passes_test PRIVATE PUMICE_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
target_link_libraries(passes_test PRIVATE pumice_execute) # for the evaluator
