# A project outside foveal that builds the C example against an installed copy, in both ways.
cmake_minimum_required(VERSION 3.24)
project(consumer LANGUAGES C)

find_package(foveal ${EXPECTED_VERSION} EXACT CONFIG REQUIRED)
add_executable(by_find_package ../../../examples/attention.c)
target_link_libraries(by_find_package PRIVATE foveal::foveal)

find_package(PkgConfig)
if(PKG_CONFIG_FOUND)
    pkg_check_modules(pc REQUIRED IMPORTED_TARGET foveal=${EXPECTED_VERSION})
    add_executable(by_pkg_config ../../../examples/attention.c)
    target_link_libraries(by_pkg_config PRIVATE PkgConfig::pc)
endif()
