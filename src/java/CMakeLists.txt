# The Java binding's glue, and its classes as a small jar. Both lie beside the library, where `pumice compile --emit jar`
# looks for them. The jar for users, which has the libraries inside, is built by Maven from java/pom.xml.
find_package(Java 17 REQUIRED COMPONENTS Development)
include(UseJava)

# jni.h is the same on every system, so that of the JDK on this machine also serves a cross build.
file(REAL_PATH ${Java_JAVAC_EXECUTABLE} javac)
cmake_path(GET javac PARENT_PATH jdk_programs)
find_path(PUMICE_JNI_INCLUDE jni.h HINTS ${jdk_programs}/../include ENV JAVA_HOME PATH_SUFFIXES include
          NO_CMAKE_FIND_ROOT_PATH REQUIRED)

add_library(pumice_jni SHARED entry.cpp natives.cpp signals.cpp)
target_include_directories(pumice_jni PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
target_include_directories(pumice_jni SYSTEM PRIVATE ${PUMICE_JNI_INCLUDE})
target_link_libraries(pumice_jni PRIVATE pumice Threads::Threads)
get_target_property(library_folder pumice LIBRARY_OUTPUT_DIRECTORY)
set_target_properties(pumice_jni PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${library_folder} INSTALL_RPATH "${origin}"
                                            BUILD_WITH_INSTALL_RPATH ON)
set(installed_library_folder ${CMAKE_INSTALL_LIBDIR})
if(WIN32)
  set(platform windows-x86_64)
  set(library_folder ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
  set(installed_library_folder ${CMAKE_INSTALL_BINDIR})
elseif(APPLE)
  set(platform macos-arm64)
else()
  set(platform linux-${CMAKE_SYSTEM_PROCESSOR})
endif()

# Where java/pom.xml looks for the libraries.
set(staged ${PROJECT_BINARY_DIR}/java/native/${platform})
add_custom_command(
  TARGET pumice_jni POST_BUILD
  COMMAND ${CMAKE_COMMAND} -E make_directory ${staged}
  COMMAND ${CMAKE_COMMAND} -E copy $<TARGET_FILE:pumice> $<TARGET_FILE:pumice_jni> ${staged}
  VERBATIM)

file(GLOB sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/java/src/main/java/org/pumice/*.java)
file(CONFIGURE OUTPUT manifest.txt CONTENT "Implementation-Version: ${PROJECT_VERSION}\nPumice-Platform: ${platform}\n")
set(CMAKE_JAVA_COMPILE_FLAGS --release 17 -encoding UTF-8)
add_jar(pumice_classes SOURCES ${sources} MANIFEST ${CMAKE_CURRENT_BINARY_DIR}/manifest.txt OUTPUT_NAME pumice-classes
        OUTPUT_DIR ${library_folder})
add_dependencies(pumice_jni pumice_classes)

install(TARGETS pumice_jni LIBRARY DESTINATION ${installed_library_folder} RUNTIME DESTINATION ${installed_library_folder})
install_jar(pumice_classes DESTINATION ${installed_library_folder})
