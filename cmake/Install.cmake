# Installs the library, the command and the headers, with the files by which CMake and pkg-config find them. The tree
# may be moved, since every path in it is relative. A wheel holds the same tree inside the Python package.
if(SKBUILD)
  set(CMAKE_INSTALL_LIBDIR lib)
endif()
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

file(RELATIVE_PATH bin_to_lib ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
set_target_properties(pumice_cli PROPERTIES EXPORT_NAME command
                      INSTALL_RPATH "${origin}/${bin_to_lib};${origin}/${bin_to_lib}/pumice")
install(FILES ${command_libraries} DESTINATION ${CMAKE_INSTALL_LIBDIR}/pumice)
install(TARGETS pumice EXPORT Pumice INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(TARGETS pumice_cli EXPORT Pumice)
install(DIRECTORY include/pumice TYPE INCLUDE)
set(PUMICE_LICENSES "" CACHE PATH "A folder with the licences of the libraries that become part of Pumice")
install(FILES LICENSE DESTINATION ${CMAKE_INSTALL_DATADIR}/pumice/licenses)
if(PUMICE_LICENSES)
  install(DIRECTORY ${PUMICE_LICENSES}/ DESTINATION ${CMAKE_INSTALL_DATADIR}/pumice/licenses)
endif()

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/Pumice)
install(EXPORT Pumice NAMESPACE Pumice:: FILE PumiceConfig.cmake DESTINATION ${package_folder})
# Every release keeps the interfaces of all before it.
write_basic_package_version_file(PumiceConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/PumiceConfigVersion.cmake DESTINATION ${package_folder})

file(RELATIVE_PATH pkgconfig_to_include ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/pumice.pc.in pumice.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/pumice.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

if(SKBUILD)
  set_target_properties(pumice_python PROPERTIES INSTALL_RPATH ${origin}/lib)
  install(TARGETS pumice_python LIBRARY DESTINATION . COMPONENT bindings)
endif()
