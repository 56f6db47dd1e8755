# Models for the tests that run without the onnx package, encoded from protobuf's text format.
cmake_path(GET PUMICE_ONNX_SCHEMA PARENT_PATH schema_folder)
file(GLOB texts CONFIGURE_DEPENDS *.txtpb)
foreach(text IN LISTS texts)
  cmake_path(GET text STEM name)
  add_custom_command(
    OUTPUT ${name}.onnx
    COMMAND ${PUMICE_PROTOC} --encode=onnx.ModelProto --proto_path=${schema_folder} ${PUMICE_ONNX_SCHEMA} < ${text} >
            ${name}.onnx
    DEPENDS ${text}
    VERBATIM)
  list(APPEND models ${name}.onnx)
endforeach()
add_custom_target(test_models ALL DEPENDS ${models})
