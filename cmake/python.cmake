# The Python package. The build leaves it, complete and relocatable, in python/foveal under the build folder.
option(FOVEAL_PYTHON "Build the Python package" OFF)
if(NOT FOVEAL_PYTHON)
    return()
endif()

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(OpenMP REQUIRED COMPONENTS C)

# Builds the extension _C.abi3.so into `folder`, for a build of the library that will lie beside it.
function(foveal_add_extension name library folder)
    file(GLOB sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/python/extension/*.c)
    add_library(${name} MODULE ${sources})
    target_link_libraries(${name} PRIVATE ${library} Python::Module OpenMP::OpenMP_C)
    target_compile_definitions(${name} PRIVATE Py_LIMITED_API=0x030A0000)
    target_compile_options(${name} PRIVATE -Wall -Wextra)
    set_target_properties(${name} PROPERTIES
        OUTPUT_NAME _C PREFIX "" SUFFIX .abi3.so LIBRARY_OUTPUT_DIRECTORY ${folder}
        INSTALL_RPATH $ORIGIN BUILD_WITH_INSTALL_RPATH ON)
endfunction()

set(package ${PROJECT_BINARY_DIR}/python/foveal)
foveal_add_extension(foveal_extension foveal ${package})
add_custom_target(foveal_python ALL
    COMMAND ${CMAKE_COMMAND} -E copy_directory ${PROJECT_SOURCE_DIR}/python/foveal ${package}
    COMMAND ${CMAKE_COMMAND} -E copy_if_different $<TARGET_FILE:foveal> ${package}/$<TARGET_SONAME_FILE_NAME:foveal>
    VERBATIM)
add_dependencies(foveal_python foveal_extension)

# A wheel installs this component alone, and takes the Python sources from the source tree.
install(FILES $<TARGET_FILE:foveal_extension> ${package}/$<TARGET_SONAME_FILE_NAME:foveal>
        DESTINATION foveal COMPONENT python EXCLUDE_FROM_ALL)
