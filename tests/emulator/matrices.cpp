/* ldmatrix, stmatrix and mma.sync, and the arithmetic that wgmma shares. Sums are in plain float32. */
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include "state.h"

namespace emu {

static std::vector<float> tabulate(int count, __half_raw (*to_half)(int)) {
    std::vector<float> values(count);
    for (int bits = 0; bits < count; bits++) values[bits] = __half2float(to_half(bits));
    return values;
}

/* These two touch only the emulator's own arrays, and take most of its time. */
#define FV_HOT __attribute__((no_sanitize("address", "undefined")))

FV_HOT void decode(int type, const void *numbers, int count, float *to) {
    static const std::vector<float> halves =
        tabulate(1 << 16, [](int bits) { return __half_raw{(uint16_t)bits}; });
    static const std::vector<float> bytes =
        tabulate(1 << 8, [](int bits) { return __nv_cvt_fp8_to_halfraw(bits, __NV_E4M3); });
    const float *table = type == FV_FLOAT16 ? halves.data() : bytes.data();
    if (type == FV_BFLOAT16)
        for (int i = 0; i < count; i++) ((uint32_t *)to)[i] = (uint32_t)((const uint16_t *)numbers)[i] << 16;
    else if (type == FV_FLOAT16)
        for (int i = 0; i < count; i++) to[i] = table[((const uint16_t *)numbers)[i]];
    else
        for (int i = 0; i < count; i++) to[i] = table[((const uint8_t *)numbers)[i]];
}

FV_HOT void multiply(float *d, const float *a, const float *b, int n, int k) {
    using Four = float __attribute__((vector_size(16), aligned(4)));
    for (ptrdiff_t row = 0; row < 16; row += 4) {
        for (ptrdiff_t column = 0; column < n; column += 8) {
            Four sums[4][2] = {};
            for (ptrdiff_t i = 0; i < k; i++)
                for (int r = 0; r < 4; r++)
                    for (int c = 0; c < 2; c++)
                        sums[r][c] += a[(row + r) * k + i] * ((const Four *)&b[i * n + column])[c];
            for (int r = 0; r < 4; r++)
                for (int c = 0; c < 2; c++) ((Four *)&d[(row + r) * n + column])[c] += sums[r][c];
        }
    }
}

struct Move {
    uint32_t *registers;
    int count;
    uint16_t *row;
    bool transpose, store;
};

static void finish_move(void *const *operands, Site site) {
    require_whole_warp("ldmatrix or stmatrix", site);
    auto *const *lanes = (Move *const *)operands;
    const Move &move = *lanes[0];
    for (int matrix = 0; matrix < move.count; matrix++) {
        for (int lane = 0; lane < 32; lane++) {
            for (int half = 0; half < 2; half++) {
                int row = lane / 4, column = lane % 4 * 2 + half;
                if (move.transpose) std::swap(row, column);
                uint16_t &in_memory = lanes[8 * matrix + row]->row[column];
                uint16_t &in_register = ((uint16_t *)&lanes[lane]->registers[matrix])[half];
                if (move.store)
                    in_memory = in_register;
                else
                    in_register = in_memory;
            }
        }
    }
}

void move_matrices(uint32_t *registers, int count, uint32_t row, bool transpose, bool store, Site site) {
    if (store) require_hopper("stmatrix", site);
    Move move = {registers, count, lane() < 8 * count ? (uint16_t *)shared_at(row, 16, 16, site) : nullptr,
                 transpose, store};
    converge("the rest of its warp, at ldmatrix or stmatrix", ALL_LANES, &move, finish_move, site);
}

struct Mma {
    int type;
    float *d;
    const uint32_t *a;
    uint32_t b[2];
};

static void finish_mma(void *const *operands, Site site) {
    require_whole_warp("mma.sync", site);
    auto *const *lanes = (Mma *const *)operands;
    uint32_t a_pairs[16][8];
    uint16_t b_numbers[16][8];
    for (int lane = 0; lane < 32; lane++) {
        for (int i = 0; i < 4; i++) {
            a_pairs[lane / 4 + i % 2 * 8][lane % 4 + i / 2 * 4] = lanes[lane]->a[i];
            b_numbers[lane % 4 * 2 + i % 2 + i / 2 * 8][lane / 4] = lanes[lane]->b[i / 2] >> i % 2 * 16;
        }
    }
    float a[16 * 16], b[16 * 8], d[16 * 8] = {};
    decode(lanes[0]->type, a_pairs, 16 * 16, a);
    decode(lanes[0]->type, b_numbers, 16 * 8, b);
    multiply(d, a, b, 8, 16);
    for (int lane = 0; lane < 32; lane++)
        for (int i = 0; i < 4; i++) lanes[lane]->d[i] += d[(lane / 4 + i / 2 * 8) * 8 + lane % 4 * 2 + i % 2];
}

void mma(int type, float *d, const uint32_t *a, uint32_t b0, uint32_t b1, Site site) {
    Mma operands = {type, d, a, {b0, b1}};
    converge("the rest of its warp, at mma.sync", ALL_LANES, &operands, finish_mma, site);
}

} // namespace emu
