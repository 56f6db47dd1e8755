# What differs between the systems and their compilers.

# `other_systems` matches the folders of a layer that are not built, and `origin` is a binary's own folder in its search path.
if(WIN32)
  set(other_systems "posix|linux|macos")
elseif(APPLE)
  set(other_systems "windows|linux")
  set(origin @loader_path)
else()
  set(other_systems "windows|macos")
  set(origin $ORIGIN)
endif()

if(NOT WIN32)
  set(CMAKE_CXX_VISIBILITY_PRESET hidden)
  set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
endif()

if(MSVC) # clang-cl, to which -Wall means every warning that there is
  add_compile_options(/W4 /utf-8 /bigobj -Wno-missing-field-initializers)
  add_compile_definitions(NOMINMAX=1 _CRT_SECURE_NO_WARNINGS)
else()
  add_compile_options(-Wall -Wextra -Wno-missing-field-initializers)
endif()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_compile_options(-ffp-contract=off) # so that constants fold to the same bits as on x86
endif()

if(MINGW)
  # g++ does not align the stack for AVX there, yet spills with instructions that need that.
  add_compile_options(-Wa,-mbig-obj $<$<CXX_COMPILER_ID:GNU>:-Wa,-muse-unaligned-vector-move>)
  # With the runtimes inside it, the DLL is one file, and cannot meet another program's version of them.
  add_link_options(-static)
  set(CMAKE_SHARED_LIBRARY_PREFIX "")
endif()

if(WIN32)
  # A program finds the DLLs that lie beside it.
  set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
  enable_language(RC)
  # As on Linux, a program's arguments are then in UTF-8, and its threads have 8 MiB of stack.
  add_library(pumice_manifest OBJECT cmake/windows/program.rc)
  target_include_directories(pumice_manifest PRIVATE cmake/windows)
  target_link_options(pumice_manifest INTERFACE $<IF:$<BOOL:${MSVC}>,/STACK:8388608;/MANIFEST:NO,LINKER:--stack=8388608>)
endif()

function(pumice_program target)
  add_executable(${target} ${ARGN})
  set_target_properties(${target} PROPERTIES BUILD_RPATH_USE_ORIGIN ON)
  if(WIN32)
    target_link_libraries(${target} PRIVATE pumice_manifest)
  endif()
endfunction()

# Keeps the library from exporting anything of the libraries inside it, so that it cannot clash with their other copies.
function(pumice_limit_exports target)
  set(lists ${PROJECT_SOURCE_DIR}/cmake/exports)
  if(MSVC)
    set_target_properties(${target} PROPERTIES WINDOWS_EXPORT_ALL_SYMBOLS ON)
  elseif(MINGW)
    target_link_options(${target} PRIVATE LINKER:--export-all-symbols LINKER:--version-script=${lists}/mingw.map)
    # Its users have C++ runtimes of their own, which must share one record of the exceptions that are in flight.
    target_sources(${target} PRIVATE ${lists}/mingw.def)
    target_link_options(${target} INTERFACE LINKER:-u,__cxa_get_globals LINKER:-u,__cxa_get_globals_fast)
  elseif(APPLE)
    target_link_options(${target} PRIVATE LINKER:-dead_strip) # each import names its library there, so none can clash
  else()
    target_link_options(${target} PRIVATE LINKER:--version-script=${lists}/linux.map LINKER:--no-undefined
                        LINKER:-Bsymbolic-functions)
  endif()
endfunction()
