/* Hopper's kernel for the products of a layer in bfloat16 that need no epilogue. With few tokens an expert
 * they are short and wait for memory, so it lists its own tiles, has little code, and keeps its stages full.
 *
 * A cluster draws pairs of tiles that share their right operand or their left one, and each block fetches
 * half of that for both.
 *
 * Warps     0-3, 4-7  64 left rows each: multiply, and meanwhile store the tile before from registers
 *           8, 9      fetch the left operand, and the right
 *           10        draws tickets, and works out their tiles
 *           11        zeroes the rows past the last end
 * Shared    ring      stages, each as large as its tile is wide: 128 left rows, then the right ones
 *           stagings  a piece of results for each warpgroup, or for each warp (sm90_direct_store.cuh)
 * Barriers  fetched[s]  8, 9 -> 0-7            stage s has landed
 *           empty[s]    0-7 of both -> 8, 9    both blocks have done with it
 *           wanted      8 -> 10                the tile is near its end; in block 0 only
 *           ticket[i]   10 -> 10 of block 1
 *           ready[i]    10 -> 0-9              tiles[i] is written
 *
 * Every tile takes a stage, so no warp is more than SLOTS + 2 tiles behind another, and the rings of tickets
 * and tiles need no barrier to say that a place is free. */
#pragma once

#include "ops/grouped_gemm/sm90_base.cuh"

/* The weights are transposed in a data gradient, and both operands in a weight gradient. */
enum { FORWARD, DGRAD, WGRAD };

enum { MOST_EXPERTS = 256, SLOTS = 8, RING = 16, BUFFER_BYTES = 224 * 1024 };

static_assert(RING > SLOTS + 2, "a tile would be overwritten while it is in use");

/* Tiles of tokens are at least a panel wide, and grow in these steps. */
enum { TOKEN_STEP = 8 };

FV_RULE constexpr int width_step(int kind) { return kind == WGRAD ? (int)FV_TILE_ROWS : (int)TOKEN_STEP; }

struct direct_params {
    fv_tensor_map left_map, out_map;
    fv_tensor_map right_maps[FV_TILE_ROWS / TOKEN_STEP]; /* each one's boxes are a step shorter */
    int32_t left_rows, right_rows, depth;
    bool paired_stages; /* an even one brings the next one's weights into L2, where they must stay a while */
    int32_t *drawn;
    fv_tensor ends, out;
};

/* A block's share of a ticket. */
struct direct_tile {
    int32_t expert, left_row, right_row;
    int32_t begin, depth; /* on the axis that is summed. A negative depth means that there is no tile. */
    int16_t right_rows;
    int16_t width; /* of the product: the same in both blocks */
    bool shares_left;
    bool left_once; /* no other ticket will want the left tile */
};

struct direct_shared {
    char buffer[BUFFER_BYTES]; /* the ring, then the stagings */
    uint64_t fetched[SLOTS], empty[SLOTS], wanted, ticket[RING], ready[RING];
    direct_tile tiles[RING];
    int32_t tickets[RING];
    int32_t bounds[MOST_EXPERTS + 1], first_lines[MOST_EXPERTS], lines;
    bool mixes; /* long tiles with short ones */
};

static_assert(sizeof(direct_shared) <= 227 * 1024, "too much shared memory");

FV_DEVICE direct_shared *shared() { return (direct_shared *)fv_shared_memory(); }

/* The panels in a piece of results. Products of tokens store little, and gain more from a longer ring. */
FV_RULE constexpr int piece_panels(int kind) { return kind == WGRAD ? 2 : 1; }
FV_RULE constexpr int staging_bytes(int kind) { return 2 * piece_panels(kind) * FV_PANEL_BYTES; }
FV_RULE constexpr int ring_bytes(int kind) { return BUFFER_BYTES - staging_bytes(kind); }

/* The rows of a weight gradient that one warp holds. */
enum { WARP_ROWS = 16 };

/* For all warps that multiply. */
enum { WORKERS_BARRIER = 3 };

FV_RULE constexpr int right_map_count(int kind) { return FV_TILE_ROWS / width_step(kind); }

FV_RULE int stage_bytes(int width) { return (FV_LEFT_ROWS + width) * FV_PANEL_ROW_BYTES; }

/* Whether a stage that would start at `offset` goes to the ring's start instead. */
FV_RULE bool wraps(int kind, int offset, int bytes) { return offset + bytes > ring_bytes(kind); }

/* Every field is known to the compiler to be the same across the warp. */
FV_DEVICE direct_tile await_tile(uint32_t number) {
    await(&shared()->ready[number % RING], number / RING & 1);
    int32_t words[sizeof(direct_tile) / 4];
    memcpy(words, &shared()->tiles[number % RING], sizeof words);
#pragma unroll
    for (int32_t &word : words) word = fv_uniform(word);
    direct_tile tile;
    memcpy(&tile, words, sizeof tile);
    return tile;
}
