/* A call stays within its buffers, writes all of its outputs, and gives the same bits whatever its workspace
 * held, wherever that lies and however many threads run. FOVEAL_CPU_ISA says which kernels are tested. */
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>

#include "harness.h"

enum { SKIPPED = 77 };

static const sizes cases[] = {
    /* rows, heads, dim, keys, slots */
    {1, 1, 16, 1, 1, FV_BFLOAT16},       {37, 5, 48, 301, 33, FV_FLOAT16},
    {300, 3, 32, 50, 7, FV_BFLOAT16},    {3, 128, 576, 70, 290, FV_BFLOAT16},
    {2, 77, 144, 9001, 700, FV_FLOAT32}, {9, 17, 80, 257, 65, FV_BFLOAT16},
    {0, 4, 32, 9, 5, FV_BFLOAT16},       {5, 4, 32, 0, 5, FV_BFLOAT16},
    {5, 4, 32, 9, 0, FV_FLOAT32},
};

/* `spare` bytes follow the workspace, which moves its start. The same byte fills it and the outputs. */
static uint64_t result(const call *c, int threads, size_t spare, unsigned char fill) {
    omp_set_num_threads(threads);
    size_t bytes = workspace_of(c);
    buffer work = new_buffer(bytes + spare, fill);
    fill_outputs(c, fill);
    if (bytes > 0) {
        expect_refusal(c, work.data, bytes - 1, FV_INVALID, "the workspace must have");
        expect_refusal(c, NULL, bytes, FV_INVALID, "the workspace must have");
    }
    EXPECT(run_call(c->op, &c->args, work.data, bytes) == FV_OK, "%s", fv_last_error());
    for (size_t i = 0; i < spare; i++) EXPECT(work.data[bytes + i] == fill, "a write past the workspace");
    free_buffer(work);
    return hash_outputs(c);
}

static void test_same_bits(operator_id op, size_t index) {
    call c;
    make_call(&c, op, cases[index]);
    const char *name = operator_names[op];
    uint64_t expected = result(&c, 1, 0, 0);
    /* Bytes of 0xff make NaN in every float type. */
    EXPECT(result(&c, 1, 254, 0xff) == expected, "%s, case %zu: old contents show through", name, index);
    EXPECT(result(&c, 3, 1, 0x7f) == expected, "%s, case %zu: 3 threads differ from 1", name, index);
    EXPECT(result(&c, 16, 100, 0xff) == expected, "%s, case %zu: 16 threads differ from 1", name, index);
    if (op == BACKWARD) {
        c.args.backward.scratch_limit = 1;
        EXPECT(result(&c, 4, 0, 0xff) == expected, "case %zu: the scratch limit changes a gradient", index);
    }
    free_call(&c);
}

/* A plan reads no data, so a call may claim any size. */
static void enlarge(call *c, int64_t from, int64_t to) {
    for (int i = 0; i < c->tensor_count; i++) {
        fv_tensor *t = c->tensors[i].tensor;
        for (int axis = 0; axis < t->ndim; axis++)
            if (t->shape[axis] == from) t->shape[axis] = to;
        *t = fv_contiguous(t->data, (fv_dtype)t->dtype, t->device, t->ndim, t->shape);
    }
}

static void test_selection_bound(operator_id op, int64_t heads) {
    call c;
    make_call(&c, op, (sizes){3, heads, 16, 3, FV_MAX_TOPK, FV_FLOAT32});
    enlarge(&c, 3, 1 << 24);
    for (int threads = 1; threads <= 16384; threads *= 4) {
        omp_set_num_threads(threads);
        EXPECT(workspace_of(&c) < (size_t)256 << 20, "%s wants %zu bytes on %d threads", operator_names[op],
               workspace_of(&c), threads);
    }
    free_call(&c);
}

static void test_scratch_limit(void) {
    call c;
    make_call(&c, BACKWARD, (sizes){3, 128, 576, 0, 2048, FV_BFLOAT16});
    enlarge(&c, 3, 1 << 20);
    omp_set_num_threads(1024);
    EXPECT(workspace_of(&c) <= (size_t)2 << 30, "the default limit gives %zu bytes", workspace_of(&c));
    for (size_t limit = 8 << 20; limit < (size_t)1 << 30; limit += limit / 3) {
        c.args.backward.scratch_limit = limit;
        EXPECT(workspace_of(&c) <= limit, "a limit of %zu gives %zu bytes", limit, workspace_of(&c));
    }
    free_call(&c);
}

int main(void) {
    call probe;
    make_call(&probe, TOPK, cases[0]);
    if (plan_call(TOPK, &probe.args, &(fv_plan){0}) == FV_UNSUPPORTED) {
        printf("skipped: %s\n", fv_last_error());
        return SKIPPED;
    }
    for (operator_id op = 0; op < OPERATORS; op++)
        for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) test_same_bits(op, i);
    test_selection_bound(TOPK, 1);
    test_selection_bound(INDEXER_TOPK, 1);
    test_selection_bound(INDEXER_TOPK, 128);
    test_scratch_limit();
    return EXIT_SUCCESS;
}
