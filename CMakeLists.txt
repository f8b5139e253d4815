cmake_minimum_required(VERSION 3.24)

file(STRINGS include/foveal/foveal.h version_line REGEX "^#define FV_VERSION ")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version_line}")
project(foveal VERSION ${version} LANGUAGES C)

if(NOT CMAKE_BUILD_TYPE)
    set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

add_library(foveal SHARED)
target_include_directories(foveal PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> PRIVATE src)
file(GLOB core_sources CONFIGURE_DEPENDS src/core/*.c src/ops/*/op.c)
list(FILTER core_sources EXCLUDE REGEX "no_gpu\\.c$")
target_sources(foveal PRIVATE ${core_sources})
target_compile_options(foveal PRIVATE $<$<COMPILE_LANGUAGE:C>:-Wall -Wextra>)

include(cmake/cpu.cmake)
include(cmake/cuda.cmake)
include(cmake/python.cmake)
