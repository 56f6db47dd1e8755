# Three programs that read a handwritten digit, built against an installed Pumice. docs/c.md has the commands.
cmake_minimum_required(VERSION 3.20)
project(PumiceExamples LANGUAGES C CXX)

find_package(Pumice 0.1 REQUIRED)

add_executable(classify_c classify.c)
target_link_libraries(classify_c PRIVATE Pumice::pumice)

add_executable(classify_cpp classify.cpp)
target_link_libraries(classify_cpp PRIVATE Pumice::pumice)

# This one has the model inside.
set(model ${CMAKE_CURRENT_SOURCE_DIR}/../digits/model.onnx)
add_custom_command(
  OUTPUT digits.o digits.h
  COMMAND Pumice::command compile ${model} --device cpu --emit obj -o digits.o
  DEPENDS ${model}
  VERBATIM)
add_executable(embedded embedded.c digits.o digits.h)
target_include_directories(embedded PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(embedded PRIVATE Pumice::pumice)
