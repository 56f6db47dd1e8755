cmake_minimum_required(VERSION 3.25)
project(Pumice VERSION 0.1.0 LANGUAGES C CXX)

option(PUMICE_BUILD_PYTHON "Build the Python bindings" OFF)
option(PUMICE_BUILD_TESTS "Build the C++ tests" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
# Only the CPU kernels gain from more than -O1, and they ask for it. The rest builds far sooner without.
set(CMAKE_CXX_FLAGS_RELEASE "-O1 -DNDEBUG")
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers)

find_program(PUMICE_CCACHE ccache)
if(PUMICE_CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  # Without these settings, ccache passes over files that use a precompiled header.
  set(CMAKE_CXX_COMPILER_LAUNCHER env CCACHE_SLOPPINESS=pch_defines,time_macros
                                  CCACHE_DEPEND=1 ${PUMICE_CCACHE})
endif()

include(cmake/Dependencies.cmake)
include(cmake/PrecompiledHeaders.cmake)

# A layer is a folder of src/, and links only the layers that it may include.
function(pumice_layer name)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
  add_library(pumice_${name} STATIC ${sources})
  target_include_directories(pumice_${name} PUBLIC ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/include)
  target_link_libraries(pumice_${name} PUBLIC ${ARGN})
endfunction()

foreach(folder IN ITEMS base graph formats passes hal plan gpu cpu runtime cli)
  add_subdirectory(src/${folder})
endforeach()
foreach(layer IN ITEMS base graph formats passes hal plan gpu runtime)
  pumice_precompile(pumice_${layer} layers)
endforeach()
pumice_precompile(pumice_cpu kernels)
if(PUMICE_BUILD_PYTHON)
  add_subdirectory(src/python)
endif()
if(PUMICE_BUILD_TESTS)
  add_subdirectory(tests/cpp)
  add_subdirectory(tests/exit)
endif()
