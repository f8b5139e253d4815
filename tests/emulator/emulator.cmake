# FOVEAL_CUDA=EMULATED: the GPU back ends, compiled for the host against this folder's PTX layer. For tests only.
option(FOVEAL_EMULATOR_SANITIZE "Watch the emulated kernels with AddressSanitizer and UBSan" OFF)

set(CMAKE_CXX_STANDARD 17)
enable_language(CXX)
find_package(CUDAToolkit REQUIRED) # for the headers that define the number and vector types

file(GLOB gpu_sources CONFIGURE_DEPENDS src/gpu/*.cu src/gpu/*/*.cu src/ops/*/*.cu)
file(GLOB emulator_sources CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/*.cpp)
set_source_files_properties(${gpu_sources} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS -O1)

add_library(foveal_emulation INTERFACE)
target_include_directories(foveal_emulation INTERFACE ${CMAKE_CURRENT_LIST_DIR}/include include src)
target_include_directories(foveal_emulation SYSTEM INTERFACE ${CUDAToolkit_INCLUDE_DIRS})
target_compile_definitions(foveal_emulation INTERFACE FOVEAL_SM90=1)
target_compile_options(foveal_emulation INTERFACE
    -Wall -Wno-unknown-pragmas -g1 -fno-strict-aliasing -fvisibility=hidden -fcf-protection=none)
if(FOVEAL_EMULATOR_SANITIZE)
    target_compile_options(foveal_emulation INTERFACE -fsanitize=address,undefined -fno-sanitize-recover=all)
    target_link_options(foveal_emulation INTERFACE -fsanitize=address,undefined)
    target_link_options(foveal PUBLIC -fsanitize=address,undefined)
endif()

add_library(foveal_emulator OBJECT ${emulator_sources})
add_library(foveal_gpu OBJECT ${gpu_sources})
target_link_libraries(foveal_emulator PUBLIC foveal_emulation)
target_link_libraries(foveal_gpu PUBLIC foveal_emulation)
target_sources(foveal PRIVATE $<TARGET_OBJECTS:foveal_emulator> $<TARGET_OBJECTS:foveal_gpu>)
target_compile_definitions(foveal PRIVATE FOVEAL_SM90=1)
# No emulated test runs the CPU back end, and optimising it would take a quarter of the build.
target_compile_options(foveal PRIVATE $<$<COMPILE_LANGUAGE:C>:-O0>)
