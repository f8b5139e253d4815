/* Hopper's clusters: thread blocks that run at the same time and can reach each other's shared memory. An
 * address is one in this block's shared memory, and stands for the same place in that of block `rank`. */
#pragma once

#include "gpu/ptx/tensor_map.cuh"

/* Block b has rank b % cluster. The kernel may start before the one ahead of it in the stream has ended, so
 * it must call fv_await_previous_kernel before it writes global memory, or reads what that one writes. */
template <typename Params>
static fv_status fv_launch_clusters(void (*kernel)(Params), int clusters, int cluster, int threads,
                                    size_t shared_bytes, const fv_call *call, const Params &params) {
    cudaLaunchAttribute attributes[2] = {};
    attributes[0].id = cudaLaunchAttributeClusterDimension;
    attributes[0].val.clusterDim = {(unsigned)cluster, 1, 1};
    attributes[1].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[1].val.programmaticStreamSerializationAllowed = 1;
    cudaLaunchConfig_t config = {dim3((unsigned)(clusters * cluster)),
                                 dim3((unsigned)threads),
                                 shared_bytes,
                                 (cudaStream_t)call->stream,
                                 attributes,
                                 2};
    return fv_launch_kernel((const void *)kernel, config, call, &params);
}

FV_DEVICE void fv_await_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

/* Lets a kernel that waits in that way start. Does nothing on earlier chips. */
FV_DEVICE void fv_admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/* True in one lane of a whole warp. Unlike a test of the lane, it tells ptxas that a copy is made only once.
 */
FV_DEVICE bool fv_elect() {
    uint32_t elected;
    asm volatile("{\n.reg .pred p;\nelect.sync _|p, 0xffffffff;\nselp.b32 %0, 1, 0, p;\n}" : "=r"(elected));
    return elected;
}

/* Adds to a count in global memory. A thread that sees it there sees the writes that this one had seen. */
FV_DEVICE void fv_signal(int32_t *count, int32_t amount) {
    asm volatile("red.release.gpu.global.add.s32 [%0], %1;" ::"l"(count), "r"(amount) : "memory");
}
FV_DEVICE int32_t fv_signals(const int32_t *count) {
    int32_t value;
    asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(count) : "memory");
    return value;
}

/* Orders the writes to global memory that this thread has seen before later tensor copies. */
FV_DEVICE void fv_fence_async_global() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

/* Waits for every thread of the cluster. A block may not end while another can still reach into it. */
FV_DEVICE void fv_cluster_sync() {
    asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory");
}

/* The same, several hundred clocks sooner, since it publishes no writes but the setting up of barriers. */
FV_DEVICE void fv_cluster_meet() {
    asm volatile(
        "fence.mbarrier_init.release.cluster;\nbarrier.cluster.arrive.relaxed;\nbarrier.cluster.wait;" ::
            : "memory");
}

FV_DEVICE uint32_t fv_address_in(int rank, uint32_t address) {
    uint32_t remote;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(address), "r"(rank));
    return remote;
}

/* Publishes no writes to the other block. */
FV_DEVICE void fv_cluster_arrive(int rank, uint32_t barrier) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(fv_address_in(rank, barrier))
                 : "memory");
}

/* Stores a word, whose 4 bytes count on the barrier as those of a bulk copy do. */
FV_DEVICE void fv_cluster_send(int rank, uint32_t to, uint32_t word, uint32_t barrier) {
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(
                     fv_address_in(rank, to)),
                 "r"(word), "r"(fv_address_in(rank, barrier))
                 : "memory");
}

/* The same for 16 aligned bytes. */
FV_DEVICE void fv_cluster_send_chunk(int rank, uint32_t to, uint4 chunk, uint32_t barrier) {
    asm volatile(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1, %2, %3, %4}, [%5];" ::
            "r"(fv_address_in(rank, to)),
        "r"(chunk.x), "r"(chunk.y), "r"(chunk.z), "r"(chunk.w), "r"(fv_address_in(rank, barrier))
        : "memory");
}

/* For wgmma's descriptors, which leave a block's rank out, the address of a byte of its shared memory is a
 * constant. They then take no registers. */
FV_DEVICE constexpr uint32_t fv_operand_address(size_t byte) { return FV_RESERVED_SHARED + (uint32_t)byte; }

/* fv_shared_memory, in a kernel that counts on that. */
FV_DEVICE char *fv_operand_memory() {
    if ((fv_shared_address(fv_shared_memory()) & 0x3ffff) != fv_operand_address(0)) __trap();
    return fv_shared_memory();
}

/* fv_stack_load into each of the first `blocks` blocks, reading global memory once. */
FV_DEVICE void fv_stack_multicast(int blocks, uint32_t to, const fv_tensor_map *map, fv_stack_place at,
                                  uint32_t barrier) {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
        "[%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(to),
        "l"(map), "r"(at.byte), "r"(at.row), "r"(at.matrix), "r"(barrier), "h"((uint16_t)((1 << blocks) - 1))
        : "memory");
}

FV_DEVICE void fv_stack_multicast(int blocks, uint32_t to, const fv_tensor_map *map, fv_stack_place at,
                                  uint32_t barrier, uint64_t policy) {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
        ".L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6, %7;" ::"r"(to),
        "l"(map), "r"(at.byte), "r"(at.row), "r"(at.matrix), "r"(barrier), "h"((uint16_t)((1 << blocks) - 1)),
        "l"(policy)
        : "memory");
}
