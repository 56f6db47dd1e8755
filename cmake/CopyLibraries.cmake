# A script that copies shared LIBRARIES into FOLDER, with those that they need but for the C and C++ runtimes. It prints
# the list of copies.
if(POLICY CMP0207)
  cmake_policy(SET CMP0207 NEW) # only silences a warning about the doubled slash in a search path
endif()
file(GET_RUNTIME_DEPENDENCIES LIBRARIES ${LIBRARIES} RESOLVED_DEPENDENCIES_VAR needed
     PRE_EXCLUDE_REGEXES "^(ld-linux.*|lib(c|m|mvec|dl|rt|pthread|gcc_s|stdc\\+\\+))\\.so" "libc\\+\\+"
     "^/(usr/lib|System)/")
file(MAKE_DIRECTORY ${FOLDER})
foreach(library IN LISTS LIBRARIES needed)
  cmake_path(GET library FILENAME name)
  file(COPY_FILE ${library} ${FOLDER}/${name} ONLY_IF_DIFFERENT)
  list(APPEND copies ${FOLDER}/${name})
endforeach()
execute_process(COMMAND ${CMAKE_COMMAND} -E echo_append "${copies}")
