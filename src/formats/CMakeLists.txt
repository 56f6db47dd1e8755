pumice_layer(formats pumice_graph)

# The ONNX schema, as tables for the upb decoder.
set(generated ${CMAKE_CURRENT_BINARY_DIR}/generated)
set(schema_code ${generated}/onnx-ml.upb.h ${generated}/onnx-ml.upb_minitable.h ${generated}/onnx-ml.upb_minitable.c)
cmake_path(GET PUMICE_ONNX_SCHEMA PARENT_PATH schema_folder)
file(MAKE_DIRECTORY ${generated})
add_custom_command(
  OUTPUT ${schema_code}
  COMMAND ${PUMICE_PROTOC} --proto_path=${schema_folder} --plugin=${PUMICE_PROTOC_UPB}
          --plugin=${PUMICE_PROTOC_UPB_MINITABLE} --upb_out=${generated} --upb_minitable_out=${generated}
          ${PUMICE_ONNX_SCHEMA}
  DEPENDS ${PUMICE_ONNX_SCHEMA}
  VERBATIM)
target_sources(pumice_formats PRIVATE ${schema_code})
set_source_files_properties(${schema_code} PROPERTIES SKIP_PRECOMPILE_HEADERS ON)
target_include_directories(pumice_formats SYSTEM PRIVATE ${generated})
target_link_libraries(pumice_formats PRIVATE third_party::upb third_party::json third_party::xxhash)
set_source_files_properties(module/write.cpp PROPERTIES COMPILE_DEFINITIONS PUMICE_VERSION="${PROJECT_VERSION}")
set_source_files_properties(module/container.cpp PROPERTIES COMPILE_OPTIONS -O3 SKIP_PRECOMPILE_HEADERS ON)
