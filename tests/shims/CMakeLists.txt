# Small libraries that tests load into a process, to watch it or to plant a fault in it.
foreach(name IN ITEMS crash_stack faulty_loader)
  add_library(${name} MODULE ${name}.cpp)
  set_target_properties(${name} PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
  target_link_options(${name} PRIVATE LINKER:--as-needed LINKER:-z,nodelete)
endforeach()
target_link_libraries(faulty_loader PRIVATE third_party::vulkan ${CMAKE_DL_LIBS})
