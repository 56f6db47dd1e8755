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

find_program(CMAKE_CXX_COMPILER_LAUNCHER ccache)
if(NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER "")
endif()

include(cmake/Dependencies.cmake)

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
if(PUMICE_BUILD_PYTHON)
  add_subdirectory(src/python)
endif()
if(PUMICE_BUILD_TESTS)
  add_subdirectory(tests/cpp)
endif()
