# Every build compiles the fuzzer's target, so that it keeps up with the importer. Only `./dev fuzz` links it.
add_library(onnx_fuzzer_target OBJECT onnx_fuzzer.cpp)
target_link_libraries(onnx_fuzzer_target PUBLIC pumice_formats)
if(PUMICE_SANITIZE MATCHES fuzzer)
  add_executable(onnx_fuzzer)
  target_link_libraries(onnx_fuzzer PRIVATE onnx_fuzzer_target)
  target_link_options(onnx_fuzzer PRIVATE -fsanitize=fuzzer)
  set_target_properties(onnx_fuzzer PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
endif()
