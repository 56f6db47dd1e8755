# Static builds of the libraries that are plain lists of files. tools/static_libraries.py puts their sources in SOURCES.
cmake_minimum_required(VERSION 3.25)
project(PumiceLibraries LANGUAGES C CXX)

if(APPLE) # zlib and libpng take TARGET_OS_MAC to mean the Mac OS of the last century
  add_compile_options(-fno-define-target-os-macros)
endif()

# library(NAME FOLDER SOURCES patterns... HEADERS files...)
function(library name folder)
  cmake_parse_arguments(PARSE_ARGV 2 its "" "" "SOURCES;HEADERS")
  list(TRANSFORM its_SOURCES PREPEND ${SOURCES}/${folder}/)
  list(TRANSFORM its_HEADERS PREPEND ${SOURCES}/${folder}/)
  file(GLOB files ${its_SOURCES})
  add_library(${name} STATIC ${files})
  target_include_directories(${name} PUBLIC ${SOURCES}/${folder})
  install(TARGETS ${name})
  install(FILES ${its_HEADERS} TYPE INCLUDE)
endfunction()

library(z zlib SOURCES adler32.c crc32.c deflate.c inf*.c trees.c zutil.c HEADERS zconf.h zlib.h)

library(png16 png SOURCES png.c png[egmprsw]*.c pngtrans.c HEADERS png.h pngconf.h)
configure_file(${SOURCES}/png/scripts/pnglibconf.h.prebuilt pnglibconf.h COPYONLY)
install(FILES ${PROJECT_BINARY_DIR}/pnglibconf.h TYPE INCLUDE)
target_include_directories(png16 PRIVATE ${PROJECT_BINARY_DIR})
target_compile_definitions(png16 PRIVATE PNG_ARM_NEON_OPT=0)
target_link_libraries(png16 PRIVATE z)

library(miniz miniz SOURCES miniz.c)
install(FILES ${SOURCES}/miniz/miniz.h DESTINATION include/miniz)

# Their headers come with the other packages, and of upb only the decoder is used.
library(utf8_range protobuf/utf8_range SOURCES utf8_range.c)
library(upb protobuf SOURCES upb/base/*.c upb/hash/*.c upb/mem/*.c upb/message/*.c upb/message/internal/*.c
        upb/mini_descriptor/*.c upb/mini_descriptor/internal/*.c upb/mini_table/*.c upb/mini_table/internal/*.c
        upb/wire/*.c upb/wire/internal/*.c)
target_link_libraries(upb PRIVATE utf8_range)

# The tests use it, and nothing that is shipped.
set(CMAKE_CXX_FLAGS_RELEASE "")
set(BUILD_GMOCK OFF CACHE BOOL "")
add_subdirectory(${SOURCES}/googletest googletest)
