/* What an emulated thread can ask of the machine. The headers in gpu/ptx are written over this. */
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <functional>

#include "core/device.h"

/* Those of the running thread. */
extern uint3 threadIdx, blockIdx;
extern dim3 blockDim, gridDim;

namespace emu {

/* As a default argument, the place of the call. Reports name it. */
struct Site {
    const char *file;
    int line;
    explicit Site(const char *file = __builtin_FILE(), int line = __builtin_LINE())
        : file(file), line(line) {}
};
#define FV_SITE emu::Site site = emu::Site(__builtin_FILE(), __builtin_LINE())

constexpr uint32_t ALL_LANES = 0xffffffff;
/* NaN in every number type, and an integer far out of any range. */
constexpr uint32_t POISON = 0x7fff7fff;

/* ---- scheduler.cpp ---- */

/* Runs a grid to its end. A fault or a deadlock gives FV_DEVICE_ERROR. */
fv_status launch(void (*body)(const void *), const void *argument, int64_t blocks, int cluster, int threads,
                 size_t shared_bytes, const fv_device &device, Site site);

/* Ends the launch. */
[[noreturn]] void fail(Site site, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* A point where another warp may run. */
void preempt();
/* Lets every other thread go first. */
void sleep();

/* Waits for the lanes in `mask`. The last to come calls `finish` with each lane's `operands`, which are null
 * for lanes that are outside the mask or have exited. */
using Finish = void (*)(void *const *operands, Site site);
void converge(const char *name, uint32_t mask, void *operands, Finish finish, Site site);

/* ---- memory.cpp ---- */

char *shared_memory();
uint32_t shared_address(const void *pointer, Site site);
/* Checks an access to shared memory, and gives its place on the host. */
char *shared_at(uint32_t address, uint32_t bytes, uint32_t alignment, Site site);
void check_global(const void *pointer, uint32_t alignment, Site site);

/* ---- barriers.cpp ---- */

constexpr int WHOLE_BLOCK = -1;
/* If it waits, it gives the number of threads that came with `vote` set. */
int barrier(int id, int threads, bool wait, bool vote, Site site);
void mbarrier_init(uint32_t address, int arrivals, Site site);
void mbarrier_arrive(uint32_t address, uint32_t expected_bytes, Site site);
void mbarrier_wait(uint32_t address, uint32_t parity, Site site);
void set_registers(int count, bool acquire, Site site);

/* ---- clusters.cpp ---- */

constexpr int OWN_BLOCK = -1; /* as a rank */
void cluster_sync(Site site);
void cluster_arrive(int rank, uint32_t barrier, Site site);
void cluster_send(int rank, uint32_t to, const void *from, uint32_t bytes, uint32_t barrier, Site site);

/* ---- copies.cpp ---- */

/* Bytes after the first `live_bytes` are zeros. */
void copy_async(uint32_t to, const void *from, uint32_t bytes, uint32_t live_bytes, Site site);
void copy_commit();
void copy_wait(int pending);
void copy_arrive(uint32_t barrier, Site site);
/* As many of 16 bytes in global memory as exist. */
struct Chunk {
    char *data;
    uint32_t bytes;
};
/* Rows of 128 bytes are swizzled in shared memory, and others are not. */
struct Tile {
    int rows;
    std::function<Chunk(int row, int byte)> find;
    int row_bytes = 128;
};
void tile_load(int rank, uint32_t to, const Tile &from, uint32_t barrier, Site site);
void tile_store(const Tile &to, uint32_t from, Site site, bool adds_floats = false);
void bulk_store(void *to, uint32_t from, uint32_t bytes, Site site);
void bulk_commit();
void bulk_wait(int pending);

/* ---- matrices.cpp ---- */

void move_matrices(uint32_t *registers, int count, uint32_t row, bool transpose, bool store, Site site);
void mma(int type, float *d, const uint32_t *a, uint32_t b0, uint32_t b1, Site site);

/* ---- wgmma.cpp ---- */

struct Wgmma {
    int type, n;
    bool transpose_a, transpose_b, accumulate;
    uint64_t a, b;
    const uint32_t *a_registers; /* null if `a` is its descriptor */
    float *d;
};
void wgmma(Wgmma operands, Site site);
void wgmma_fence(Site site);
void wgmma_commit(Site site);
void wgmma_wait(int pending, Site site);

} // namespace emu
