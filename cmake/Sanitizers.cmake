# Builds everything for `-fsanitize=`, as `./dev sanitize` and `./dev fuzz` ask.
set(PUMICE_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")

if(PUMICE_SANITIZE)
  # -Og and line tables alone are the quickest to build. The C++ library's checks see overruns inside an allocation.
  add_compile_options(-fsanitize=${PUMICE_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer -Og -g1 -w)
  add_compile_definitions(_GLIBCXX_ASSERTIONS)
  add_link_options(-fsanitize=${PUMICE_SANITIZE})
endif()

option(PUMICE_UNITE_FOLDERS "Compile each folder as one file" ON)

# Most of a build goes on the same library templates in every file, so each folder is compiled as one.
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
