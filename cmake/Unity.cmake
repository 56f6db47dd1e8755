# Most of a build's time goes on the same library templates in every file, so each folder is compiled as one file. Two
# files of a folder must therefore not give one name to different things, even in unnamed namespaces.
option(PUMICE_UNITE_FOLDERS "Compile each folder as one file" ON)

# Left out are the folders that use the same local names in many files, and the files that configure a library.
function(pumice_unite_folders target)
  if(NOT PUMICE_UNITE_FOLDERS)
    return()
  endif()
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  foreach(source IN LISTS ARGN)
    cmake_path(GET source PARENT_PATH folder)
    cmake_path(RELATIVE_PATH folder BASE_DIRECTORY ${PROJECT_SOURCE_DIR})
    if(NOT folder MATCHES "/(operators|kernels|emit|simd|capi)$" AND NOT source MATCHES "_library.cpp$")
      string(MAKE_C_IDENTIFIER ${folder} group)
      set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
    endif()
  endforeach()
endfunction()
