/* wgmma. Each warp does its own 16 rows, and only when it waits for them. Until then the accumulators keep
 * their old values, and a change to them or to an operand in shared memory fails the launch. */
#include "state.h"

namespace emu {

constexpr int K_BYTES = 32, CHUNK_BYTES = 16, MAX_N = 256;

struct Descriptor {
    uint32_t start, leading, stride;
    uint32_t width; /* of a swizzled row; CHUNK_BYTES means no swizzle */
};

static Descriptor parse(uint64_t bits, Site site) {
    constexpr uint64_t known = 0xc0003fff3fff3fff;
    if (bits & ~known)
        fail(site, "descriptor %016llx has a base offset or reserved bits", (unsigned long long)bits);
    constexpr uint32_t widths[] = {CHUNK_BYTES, 128, 64, 32};
    auto field = [=](int shift) { return (uint32_t)(bits >> shift & 0x3fff) << 4; };
    return {field(0), field(16), field(32), widths[bits >> 62]};
}

/* Memory holds lines: rows of the operand, or if it is transposed its columns. */
static uint32_t chunk_address(const Descriptor &d, bool transposed, uint32_t line, uint32_t byte) {
    bool swapped = transposed && d.width == CHUNK_BYTES;
    uint32_t across = swapped ? d.leading : d.stride, along = swapped ? d.stride : d.leading;
    uint32_t address =
        d.start + line / 8 * across + line % 8 * d.width + byte / d.width * along + byte % d.width;
    return address ^ (address >> 7 & (d.width / CHUNK_BYTES - 1)) << 4;
}

/* Rows [first, first + count) of an operand, as [count, k], or [k, count] if it is transposed. */
static std::vector<char> read_operand(uint64_t bits, bool transposed, int first, int count, Site site) {
    Descriptor descriptor = parse(bits, site);
    std::vector<char> operand((size_t)count * K_BYTES);
    int lines = transposed ? K_BYTES / 2 : count, line_bytes = transposed ? 2 * count : K_BYTES;
    for (int line = 0; line < lines; line++) {
        for (int byte = 0; byte < line_bytes; byte += CHUNK_BYTES) {
            uint32_t address = transposed ? chunk_address(descriptor, true, line, byte + 2 * first)
                                          : chunk_address(descriptor, false, line + first, byte);
            memcpy(&operand[line * line_bytes + byte], shared_at(address, CHUNK_BYTES, CHUNK_BYTES, site),
                   CHUNK_BYTES);
        }
    }
    return operand;
}

static std::vector<char> read_a(const Wgmma &w, Site site) {
    return read_operand(w.a, w.transpose_a, self->index / 32 % 4 * 16, 16, site);
}
static std::vector<char> read_b(const Wgmma &w, Site site) {
    return read_operand(w.b, w.transpose_b, 0, w.n, site);
}

static std::vector<float> read_accumulators(const Product &product) {
    std::vector<float> values;
    values.reserve((size_t)16 * product.shape.n);
    for (const float *d : product.d) values.insert(values.end(), d, d + product.shape.n / 2);
    return values;
}

static void issue(void *const *operands, Site site) {
    require_whole_warp("wgmma", site);
    auto *const *lanes = (Wgmma *const *)operands;
    const Wgmma &w = *lanes[0];
    if (!self->warp->fenced) fail(site, "a warp's first wgmma needs a fence before it");
    if (w.type == FV_FLOAT8_E4M3 && (w.transpose_a || w.transpose_b))
        fail(site, "8-bit operands cannot be transposed");
    Product &product = self->warp->products.items.emplace_back();
    product.shape = w, product.site = site;
    product.a = w.a_registers ? std::vector<char>((size_t)16 * K_BYTES) : read_a(w, site);
    product.b = read_b(w, site);
    for (int lane = 0; lane < 32; lane++) {
        if (lanes[lane]->a != w.a || lanes[lane]->b != w.b || lanes[lane]->accumulate != w.accumulate)
            fail(site, "a warp's lanes give wgmma different operands");
        product.d[lane] = lanes[lane]->d;
        for (int i = 0; w.a_registers && i < 4; i++)
            memcpy(&product.a[(lane / 4 + i % 2 * 8) * K_BYTES + i / 2 * 16 + lane % 4 * 4],
                   &lanes[lane]->a_registers[i], 4);
    }
    product.seen = read_accumulators(product);
}

/* Decodes [rows, columns] numbers, which are stored as [columns, rows] if `flip` is set. */
static void decode_matrix(int type, const std::vector<char> &numbers, int rows, int columns, bool flip,
                          float *to) {
    static float stored[K_BYTES * MAX_N];
    decode(type, numbers.data(), rows * columns, flip ? stored : to);
    for (int row = 0; flip && row < rows; row++)
        for (int column = 0; column < columns; column++)
            to[row * columns + column] = stored[column * rows + row];
}

static void execute(const Product &product) {
    const Wgmma &w = product.shape;
    if ((!w.a_registers && read_a(w, product.site) != product.a) || read_b(w, product.site) != product.b)
        fail(product.site, "an operand of this wgmma changed in shared memory while it was in flight");
    static float a[16 * K_BYTES], b[K_BYTES * MAX_N], d[16 * MAX_N];
    int k = K_BYTES / fv_dtype_bytes(w.type);
    decode_matrix(w.type, product.a, 16, k, w.transpose_a, a);
    decode_matrix(w.type, product.b, k, w.n, !w.transpose_b, b);
    std::fill_n(d, 16 * w.n, 0.0f);
    multiply(d, a, b, w.n, k);
    for (int lane = 0; lane < 32; lane++) {
        for (int i = 0; i < w.n / 2; i++) {
            float sum = d[(lane / 4 + (i & 2) * 4) * w.n + i / 4 * 8 + lane % 4 * 2 + i % 2];
            product.d[lane][i] = w.accumulate ? product.d[lane][i] + sum : sum;
        }
    }
}

static void retire(void *const *operands, Site site) {
    require_whole_warp("wgmma", site);
    Groups<Product> &products = self->warp->products;
    for (const Product &product : products.items)
        if (memcmp(read_accumulators(product).data(), product.seen.data(),
                   product.seen.size() * sizeof(float)) != 0)
            fail(product.site, "the accumulators of this wgmma were written while it was in flight");
    products.wait(*(int *)operands[0], execute);
    for (Product &product : products.items) product.seen = read_accumulators(product);
}

static const char *const REST_OF_WARP = "the rest of its warp, at a wgmma instruction";

void wgmma(Wgmma operands, Site site) { converge(REST_OF_WARP, ALL_LANES, &operands, issue, site); }
void wgmma_wait(int pending, Site site) { converge(REST_OF_WARP, ALL_LANES, &pending, retire, site); }

void wgmma_fence(Site site) {
    require_hopper("wgmma", site);
    converge(
        REST_OF_WARP, ALL_LANES, nullptr, [](void *const *, Site) { self->warp->fenced = true; }, site);
}

void wgmma_commit(Site site) {
    converge(
        REST_OF_WARP, ALL_LANES, nullptr, [](void *const *, Site) { self->warp->products.commit(); }, site);
}

} // namespace emu
