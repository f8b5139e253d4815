# The CPU back end.
find_package(OpenMP REQUIRED COMPONENTS C)
file(GLOB cpu_sources CONFIGURE_DEPENDS src/cpu/*.c src/ops/*/cpu*.c)
target_sources(foveal PRIVATE ${cpu_sources})
target_link_libraries(foveal PRIVATE OpenMP::OpenMP_C m)
