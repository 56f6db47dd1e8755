# Finds the libraries that Pumice is built from. Those of libpumice are headers or static, and become part of it.
# Installed ones come first. If any is missing, the whole set is fetched from conda-forge into the build folder.

set(library_variables "^PUMICE_(.*_INCLUDE|.*_LIBRARY|PROTOC.*|ONNX_SCHEMA)$")

macro(pumice_find_libraries)
  find_path(PUMICE_FMT_INCLUDE fmt/base.h)
  find_path(PUMICE_HIGHWAY_INCLUDE hwy/x86_cpuid.h)
  find_path(PUMICE_VULKAN_INCLUDE vulkan/vulkan_core.h)
  find_path(PUMICE_SPIRV_INCLUDE spirv/unified1/spirv.hpp11)
  find_path(PUMICE_VMA_INCLUDE vk_mem_alloc.h PATH_SUFFIXES vma)
  find_path(PUMICE_OPENCL_INCLUDE CL/cl.h)
  find_path(PUMICE_XXHASH_INCLUDE xxhash.h)
  find_path(PUMICE_HASH_MAP_INCLUDE ankerl/unordered_dense.h)
  find_path(PUMICE_CLI11_INCLUDE CLI/CLI.hpp)
  find_path(PUMICE_JSON_INCLUDE nlohmann/json.hpp)
  find_path(PUMICE_UPB_INCLUDE upb/generated_code_support.h)
  find_path(PUMICE_MINIZ_INCLUDE miniz/miniz.h)
  find_library(PUMICE_MINIZ_LIBRARY libminiz.so.3)
  find_path(PUMICE_JPEG_INCLUDE jpeglib.h)
  find_library(PUMICE_JPEG_LIBRARY libjpeg.so.8)
  find_path(PUMICE_PNG_INCLUDE png.h)
  find_library(PUMICE_PNG_LIBRARY libpng16.a)
  find_library(PUMICE_ZLIB_LIBRARY libz.a)
  find_path(PUMICE_SNDFILE_INCLUDE sndfile.h)
  find_library(PUMICE_SNDFILE_LIBRARY libsndfile.so.1)
  find_library(PUMICE_UPB_LIBRARY libupb.a)
  find_library(PUMICE_UTF8_RANGE_LIBRARY libutf8_range.a)
  find_program(PUMICE_PROTOC protoc)
  find_program(PUMICE_PROTOC_UPB protoc-gen-upb)
  find_program(PUMICE_PROTOC_UPB_MINITABLE protoc-gen-upb_minitable)
  list(TRANSFORM CMAKE_PREFIX_PATH APPEND "/lib/python3*/site-packages/onnx" OUTPUT_VARIABLE onnx_patterns)
  file(GLOB onnx_packages ${onnx_patterns} "/usr/lib/python3/dist-packages/onnx")
  find_file(PUMICE_ONNX_SCHEMA onnx-ml.proto HINTS ${onnx_packages} PATH_SUFFIXES onnx)

  get_cmake_property(missing CACHE_VARIABLES)
  list(FILTER missing INCLUDE REGEX "${library_variables}")
  foreach(name IN LISTS missing)
    if(NOT "${${name}}" MATCHES "-NOTFOUND$")
      list(REMOVE_ITEM missing ${name})
    endif()
  endforeach()
endmacro()

pumice_find_libraries()
if(missing)
  message(STATUS "Fetching libraries from conda-forge, for want of: ${missing}")
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)
  execute_process(
    COMMAND ${Python_EXECUTABLE} ${PROJECT_SOURCE_DIR}/tools/environments.py libraries ${PROJECT_BINARY_DIR}/libraries
    COMMAND_ERROR_IS_FATAL ANY)
  # Headers and tools of one library must match, so nothing found earlier is kept.
  get_cmake_property(found CACHE_VARIABLES)
  list(FILTER found INCLUDE REGEX "${library_variables}")
  foreach(name IN LISTS found)
    unset(${name} CACHE)
  endforeach()
  list(PREPEND CMAKE_PREFIX_PATH ${PROJECT_BINARY_DIR}/libraries)
  pumice_find_libraries()
  if(missing)
    message(FATAL_ERROR "Not found: ${missing}")
  endif()
endif()

foreach(name IN ITEMS fmt highway vulkan spirv vma opencl xxhash hash_map cli11 json upb miniz jpeg png sndfile)
  string(TOUPPER ${name} upper)
  add_library(third_party::${name} INTERFACE IMPORTED GLOBAL)
  target_include_directories(third_party::${name} INTERFACE ${PUMICE_${upper}_INCLUDE})
endforeach()
target_link_libraries(third_party::upb INTERFACE ${PUMICE_UPB_LIBRARY} ${PUMICE_UTF8_RANGE_LIBRARY})
target_link_libraries(third_party::png INTERFACE ${PUMICE_PNG_LIBRARY} ${PUMICE_ZLIB_LIBRARY})

# conda-forge has no static builds of these, so the command brings its own copies. Linking the originals would put that
# whole folder, with its C++ runtime, on the command's search path.
set(copies_folder ${PROJECT_BINARY_DIR}/python/pumice)
foreach(name IN ITEMS miniz jpeg sndfile)
  string(TOUPPER ${name} upper)
  list(APPEND shared_libraries ${PUMICE_${upper}_LIBRARY})
  cmake_path(GET PUMICE_${upper}_LIBRARY FILENAME file_name)
  target_link_libraries(third_party::${name} INTERFACE ${copies_folder}/${file_name})
endforeach()
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${shared_libraries})
execute_process(
  COMMAND ${CMAKE_COMMAND} "-DLIBRARIES=${shared_libraries}" -DFOLDER=${copies_folder}
          -P ${CMAKE_CURRENT_LIST_DIR}/CopyLibraries.cmake
  OUTPUT_VARIABLE command_libraries COMMAND_ERROR_IS_FATAL ANY)

target_compile_definitions(third_party::xxhash INTERFACE XXH_INLINE_ALL)

find_package(Threads REQUIRED)
