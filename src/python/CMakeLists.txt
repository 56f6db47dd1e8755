find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module OPTIONAL_COMPONENTS ${SKBUILD_SABI_COMPONENT})
execute_process(
  COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

set(package ${PROJECT_BINARY_DIR}/python/pumice)
nanobind_add_module(pumice_python STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS building.cpp generation.cpp
                    gguf_metadata.cpp graph.cpp interpreter.cpp jax.cpp module.cpp numerics.cpp recurrent.cpp
                    signals.cpp subgraphs.cpp)
target_sources(pumice_python PRIVATE lazy/bindings.cpp lazy/compiled_trace.cpp lazy/dlpack.cpp lazy/recorder.cpp
                                     lazy/tape.cpp lazy/trace.cpp lazy/values.cpp lazy/views.cpp)
target_include_directories(pumice_python PRIVATE ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/include)
target_compile_definitions(pumice_python PRIVATE PUMICE_VERSION="${PROJECT_VERSION}")
target_link_libraries(pumice_python PRIVATE pumice third_party::fmt third_party::json)
if(LINUX)
  target_link_options(pumice_python PRIVATE LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports/bindings.map)
  # An RPATH, unlike a RUNPATH, lets the interpreter's own be searched too. Or a conda environment would get the system's
  # C++ runtime from this module, and frameworks that are imported later would find that too old.
  target_link_options(pumice_python PRIVATE LINKER:--disable-new-dtags)
endif()
set_target_properties(
  pumice_python PROPERTIES OUTPUT_NAME _native LIBRARY_OUTPUT_DIRECTORY ${package}
                           BUILD_RPATH_USE_ORIGIN ON)
if(WIN32) # In a cross build, nanobind would add the ABI's tag, which Python on Windows does not look for.
  set_target_properties(pumice_python PROPERTIES SUFFIX .pyd)
endif()

if(SKBUILD)
  return()
endif()

# Links, so that the build folder is importable and an edit to the Python source needs no build.
file(GLOB entries CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/python/pumice/*)
list(FILTER entries EXCLUDE REGEX "__pycache__")
file(MAKE_DIRECTORY ${package})
foreach(entry IN LISTS entries)
  cmake_path(GET entry FILENAME name)
  cmake_path(RELATIVE_PATH entry BASE_DIRECTORY ${package})
  file(CREATE_LINK ${entry} ${package}/${name} SYMBOLIC)
endforeach()
file(CREATE_LINK ${PROJECT_SOURCE_DIR}/python/jax_plugins ${package}/../jax_plugins SYMBOLIC)
# What an installed package's metadata tells torch.compile.
file(WRITE ${package}-${PROJECT_VERSION}.dist-info/METADATA "Name: pumice\nVersion: ${PROJECT_VERSION}\n")
file(WRITE ${package}-${PROJECT_VERSION}.dist-info/entry_points.txt
     "[torch_dynamo_backends]\npumice = pumice.torch._compile:backend\n")
file(CREATE_LINK ../../bin ${package}/bin SYMBOLIC)
