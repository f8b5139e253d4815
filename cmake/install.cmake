# What `cmake --install` gives C users. The installed tree may be moved.
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

add_library(foveal::foveal ALIAS foveal)
set_target_properties(foveal PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})
if(NOT APPLE)
    # Hidden visibility alone lets through what the C++ and CUDA runtimes declare as visible.
    target_link_options(foveal PRIVATE LINKER:--version-script=${CMAKE_CURRENT_LIST_DIR}/exports.map)
    set_property(TARGET foveal APPEND PROPERTY LINK_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/exports.map)
endif()

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/foveal)
install(TARGETS foveal EXPORT foveal INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/foveal TYPE INCLUDE)
# The library's dependencies are all private, so its exported target is the whole package.
install(EXPORT foveal NAMESPACE foveal:: FILE fovealConfig.cmake DESTINATION ${package_folder})
write_basic_package_version_file(fovealConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/fovealConfigVersion.cmake DESTINATION ${package_folder})

file(RELATIVE_PATH pc_to_includes ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(${CMAKE_CURRENT_LIST_DIR}/foveal.pc.in foveal.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/foveal.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
