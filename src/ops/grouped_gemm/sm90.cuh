/* The grouped product on Hopper. Two blocks form a cluster, which stays on its multiprocessors and draws
 * pairs of tiles from a counter. The pair has one right operand, and each block fetches half of it for both.
 *
 * Warps     0-3, 4-7  64 left rows each: decode them if they are packed, multiply, and finish
 *           8         fetches bfloat16, by tensor map
 *           9         fetches a packed left operand, and copies with cp.async whatever has no tensor map. If
 *                     there is none of either, it stores for the second warpgroup
 *           10        draws tickets, looks up their tiles, and brings what they add to into L2
 *           11        stores pieces (sm90_pieces.cuh), or a plain result: the scaled sums in 16 bits
 *           all       may first expand a packed right operand (sm90_expand.cuh)
 * Shared    stagings  for each warpgroup: float32 sums, or a plain result or half of one
 *           stages    four of the right operand, of the left, and of its scales
 * Barriers  fetched[s], copied[s]  8, 9 -> 0-7          their parts of stage s have landed
 *           finished[s]            0-7 -> 11            it holds a piece's results
 *           empty[s]               0-7 of both -> 8-9   both blocks have done with it, and 11 with a piece
 *           noted                  11 -> 0-7            the factors of a GLU's tile are there
 *           wanted                 8 -> 10              the tile is near its end; in block 0 only
 *           ticket[i]              10 -> 10 of block 1
 *           ready[i]               10 -> all            tiles[i] is written
 *           started[i]             0 -> 4-7             in bfloat16, group 0 has its lead on tiles[i]
 *           stagings[g]            group g <-> 11, or 9
 *
 * Every tile takes a stage, so no warp is more than STAGES + 2 tiles behind another, and the rings of
 * tickets and tiles need no barrier to say that a place is free. */
#pragma once

#include "ops/grouped_gemm/gpu_slab.cuh"
#include "ops/grouped_gemm/sm90_maps.cuh"

enum { STAGES = 4, RING = 8 };

static_assert(RING > STAGES + 2, "a tile would be overwritten while it is in use");

struct sm90_params {
    fv_tensor_map left_map, right_map, out_map;
    fv_tensor_map pre_maps[2], d_pre_maps[2]; /* of gates and of ups, unless they are interleaved */
    fv_product product;
    bool left_mapped, right_mapped, out_mapped;
    bool only_mapped;    /* warp 9 has nothing to do */
    bool in_pieces;      /* the results leave as sm90_pieces.cuh describes */
    int32_t expanders;   /* the clusters that stay on to expand, and then draw their first tickets */
    int32_t early_spans; /* those that all clusters expand */
};

struct control {
    fv_tile tiles[RING];
    uint64_t fetched[STAGES], copied[STAGES], empty[STAGES];
    uint64_t wanted, noted, ticket[RING], ready[RING], started[RING];
    union {
        fv_pipe stagings[2];
        uint64_t finished[STAGES];
    };
    int32_t tickets[RING];
};

template <int BITS>
struct shared_layout {
    static constexpr int PARTS = BITS == 16 ? 2 : 1; /* in which a plain result passes through the staging */
    char stagings[2][4 / PARTS * FV_PANEL_BYTES];
    char rights[STAGES][FV_RIGHT_STAGE_BYTES];
    char lefts[STAGES][fv_left_data_bytes(BITS == 4 ? 8 : BITS)]; /* a panel at least */
    char scales[STAGES][BITS == 16 ? 16 : FV_SCALE_TILE_BYTES];
    control c;
};

static_assert(sizeof(shared_layout<16>) <= 227 * 1024 && sizeof(shared_layout<8>) <= 227 * 1024,
              "too much shared memory");

template <int BITS>
FV_DEVICE shared_layout<BITS> *shared() {
    return (shared_layout<BITS> *)fv_shared_memory();
}

/* The first stage's tile of scales for a line of the left operand. Ups that lie apart from their gates have a
 * tile of their own, in the half of a staging that a GLU leaves free. */
template <int BITS>
FV_DEVICE char *scale_tile(int ups, int line) {
    return ups && line & FV_GLU_RUN ? shared<BITS>()->stagings[0] + 2 * FV_PANEL_BYTES
                                    : shared<BITS>()->scales[0];
}

FV_DEVICE bool stays_to_expand(const sm90_params &p) { return (int)blockIdx.x < CLUSTER * p.expanders; }

FV_DEVICE const fv_tile &await_tile(control *c, uint32_t number) {
    await(&c->ready[number % RING], number / RING & 1);
    return c->tiles[number % RING];
}

struct ring_place {
    int slot;
    uint32_t parity;
};

FV_DEVICE void advance(ring_place *at) {
    if (++at->slot == STAGES) *at = {0, at->parity ^ 1};
}

/* A warp is done with a stage, and lane r tells block r. A packed one the lanes have read themselves, so each
 * tells its own block: racecheck lets no lane answer for another, whatever barrier lies between. */
FV_RULE int release_arrivals(bool packed) { return packed ? 32 + CLUSTER - 1 : CLUSTER; }

template <int BITS>
FV_DEVICE void release(control *c, int slot, int lane) {
    const uint32_t barrier = fv_shared_address(&c->empty[slot]);
    if (BITS < 16) fv_mbarrier_arrive(barrier);
    if (lane < CLUSTER && (BITS == 16 || lane != cluster_rank())) fv_cluster_arrive(lane, barrier);
}

/* Products as narrow as a tile allows. With bfloat16, less than 128 would only wait for the left operand. */
template <int BITS>
FV_DEVICE int tile_width(const fv_product &p, const fv_tile &tile) {
    if (tile.right_rows > 128)
        return tile.right_rows > 192 || (BITS == 16 && p.right_layout.transposed) ? 256 : 192;
    return tile.right_rows > 64 || BITS == 16 ? 128 : 64;
}
