/* foveal: DeepSeek sparse attention for training, on NVIDIA GPUs and on the CPU.
 *
 * Each operator has an argument struct and two functions:
 *
 *     fv_NAME_plan(args, &plan)              checks the arguments; gives the workspace size and the back end
 *     fv_NAME(args, work, bytes, stream)     checks them again and does the work
 *
 * On a GPU a call queues its work on `stream` (a cudaStream_t) and returns. It never allocates, synchronises
 * or reads device memory on the host, so a CUDA graph can capture it. On the CPU `stream` is ignored and the
 * work is done when the call returns. A call that is refused has written nothing.
 *
 * All tensors of a call, and its workspace, live on one device. The workspace may hold anything and have any
 * alignment. Outputs are overwritten whole, and may not overlap each other, the inputs or the workspace.
 *
 * Inputs may have any strides. Those marked "rows" are read in place when their last axis is contiguous and,
 * on a GPU, each row starts on a 16-byte boundary; otherwise the plan includes room for a copy. Outputs are
 * contiguous, and those marked "rows" start on a 16-byte boundary on a GPU.
 *
 * Zero an argument struct, then set `size` to its sizeof. Later versions add fields at the end only, with 0
 * as their default. All functions may be called from any thread. */
#ifndef FOVEAL_FOVEAL_H
#define FOVEAL_FOVEAL_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#if defined(__GNUC__)
#define FV_API __attribute__((visibility("default")))
#else
#define FV_API
#endif

#define FV_VERSION "0.1.0"

/* ---- Limits ---- */

#define FV_MAX_HEADS 128         /* attention heads */
#define FV_MAX_DIM 576           /* D and d_v, each a multiple of 16 */
#define FV_MAX_INDEX_HEADS 64    /* indexer heads */
#define FV_INDEX_DIM 128         /* the indexer's head dimension */
#define FV_MAX_TOPK 4096         /* keys that a selection keeps for a row */
#define FV_MAX_EXTENT 0x7fff0000 /* any one axis: tokens, keys or slots */

/* ---- Basics ---- */

typedef enum {
    FV_OK = 0,
    FV_INVALID = 1,     /* the arguments are wrong */
    FV_UNSUPPORTED = 2, /* they are right, but no back end in this build runs them on this device */
    FV_DEVICE_ERROR = 3 /* CUDA reported a failure */
} fv_status;

typedef enum {
    FV_FLOAT32 = 1,
    FV_FLOAT16 = 2,
    FV_BFLOAT16 = 3,
    FV_FLOAT8_E4M3 = 4, /* finite-only: torch.float8_e4m3fn */
    FV_INT32 = 5,
    FV_INT64 = 6
} fv_dtype;

#define FV_CPU (-1)

/* A view of memory that the caller owns. An optional tensor is absent when its ndim is 0. */
typedef struct {
    void *data;
    int32_t dtype;  /* an fv_dtype */
    int32_t device; /* FV_CPU, or a CUDA device's index */
    int32_t ndim;
    int64_t shape[4];
    int64_t stride[4]; /* in elements */
} fv_tensor;

typedef struct {
    size_t workspace_bytes; /* depends on shapes, types and layouts, never on values */
    const char *backend;    /* "cpu", "sm80" or "sm90" */
} fv_plan;

typedef struct {
    char name[256];          /* the GPU's name, or the CPU's instruction set */
    const char *backends[4]; /* those that run here, fastest first, then NULL */
    int32_t capability;      /* 90 on Hopper; 0 on the CPU */
    int32_t processors;      /* multiprocessors, or CPU threads */
} fv_device_info;

/* The library's version, which may be later than this header's FV_VERSION. */
FV_API const char *fv_version(void);

/* Why this thread's latest failed call failed. Valid until its next failure. */
FV_API const char *fv_last_error(void);

/* A contiguous view of `data`. */
FV_API fv_tensor fv_contiguous(void *data, fv_dtype dtype, int32_t device, int32_t ndim,
                               const int64_t *shape);

/* 0 without a driver, or in a build without CUDA. */
FV_API int32_t fv_gpu_count(void);

FV_API fv_status fv_describe_device(int32_t device, fv_device_info *info);

/* ---- Sparse attention ----
 *
 * Query t attends to the rows of kv that indices[t] names. A slot is live when its position is below
 * lengths[t] and its id is in [0, N). Dead slots have no effect, and a repeated id counts twice.
 *
 *     s_n = scale * q[t,h] . kv[id_n]        lse = ln sum_n exp(s_n)
 *     out[t,h] = sum_n exp(s_n - logaddexp(lse, sink[h])) * kv[id_n, :d_v]
 *
 * A row with no live slot has out = 0, lse = -inf and dq = 0, and adds nothing to dkv or d_sink. */

typedef struct {
    fv_tensor q;       /* [T,H,D] rows: bfloat16 or float16; float32 too on the CPU */
    fv_tensor kv;      /* [N,D] rows: q's type */
    fv_tensor indices; /* [T,K] int32 or int64 */
    fv_tensor lengths; /* [T] int32 or int64, clamped to [0, K]; optional, K by default */
    fv_tensor sink;    /* [H] float32 or 16-bit; optional, -inf by default */
    float scale;       /* usually 1/sqrt(D) */
} fv_attention_inputs;

typedef struct {
    size_t size;
    fv_attention_inputs in;
    fv_tensor out; /* output [T,H,d_v] rows: q's type, d_v <= D */
    fv_tensor lse; /* output [T,H] float32 */
} fv_attention_forward_args;

FV_API fv_status fv_attention_forward_plan(const fv_attention_forward_args *args, fv_plan *plan);
FV_API fv_status fv_attention_forward(const fv_attention_forward_args *args, void *work, size_t bytes,
                                      void *stream);

typedef struct {
    size_t size;
    fv_attention_inputs in; /* as given to the forward */
    fv_tensor out;          /* [T,H,d_v] rows, from the forward */
    fv_tensor lse;          /* [T,H] float32, from the forward */
    fv_tensor dout;         /* [T,H,d_v] rows: q's type */
    fv_tensor dq;           /* output [T,H,D] rows: q's type */
    fv_tensor dkv;          /* output [N,D] rows: q's type or float32; always summed in 32 bits or more */
    fv_tensor d_sink;       /* output [H] float32; optional */
    /* The most workspace to use beyond two float32 copies of dkv and any copies of inputs; 0 means 2 GiB.
     * Less is slower. What one query needs is always taken. */
    size_t scratch_limit;
    int32_t deterministic; /* nonzero: the same bits on every run, or FV_UNSUPPORTED */
} fv_attention_backward_args;

FV_API fv_status fv_attention_backward_plan(const fv_attention_backward_args *args, fv_plan *plan);
FV_API fv_status fv_attention_backward(const fv_attention_backward_args *args, void *work, size_t bytes,
                                       void *stream);

/* ---- Selection ----
 *
 * Row t scores the keys j in [starts[t], ends[t]), which are clamped to [0, N]:
 *
 *     score[t,j] = scale * k_scale[j] * sum_h weights[t,h] * relu(q[t,h] . k[j])
 *
 * Selection is exact. Ties go to the lower id, -0 equals +0, -inf is an ordinary score and NaN ranks below
 * it. */

typedef struct {
    fv_tensor q;       /* [T,Hi,128] rows: bfloat16, float16 or E4M3; float32 too on the CPU */
    fv_tensor k;       /* [N,128] rows: q's type */
    fv_tensor weights; /* [T,Hi] float32 or 16-bit */
    fv_tensor k_scale; /* [N] float32 or 16-bit; optional, 1 by default */
    fv_tensor starts;  /* [T] int32 or int64; optional, 0 by default */
    fv_tensor ends;    /* [T] int32 or int64; optional, N by default */
    float scale;       /* usually 1 */
} fv_indexer_inputs;

/* The best K keys of each row, where K is the width of `indices`. */
typedef struct {
    fv_tensor indices; /* output [T,K] int32: ascending ids, then -1 */
    fv_tensor lengths; /* output [T] int32: how many ids the row has */
    fv_tensor scores;  /* output [T,K] float32: each id's score, then -inf; optional */
} fv_selection;

typedef struct {
    size_t size;
    fv_indexer_inputs in;
    fv_selection out;
} fv_indexer_topk_args;

/* Scores and selects with no [T,N] matrix. Equals fv_topk of the same back end's fv_indexer_scores. */
FV_API fv_status fv_indexer_topk_plan(const fv_indexer_topk_args *args, fv_plan *plan);
FV_API fv_status fv_indexer_topk(const fv_indexer_topk_args *args, void *work, size_t bytes, void *stream);

typedef struct {
    size_t size;
    fv_indexer_inputs in;
    fv_tensor scores; /* output [T,N] float32; -inf outside a row's range */
} fv_indexer_scores_args;

FV_API fv_status fv_indexer_scores_plan(const fv_indexer_scores_args *args, fv_plan *plan);
FV_API fv_status fv_indexer_scores(const fv_indexer_scores_args *args, void *work, size_t bytes,
                                   void *stream);

typedef struct {
    size_t size;
    fv_tensor scores;  /* [T,N] float32 or 16-bit */
    fv_tensor lengths; /* [T] int32 or int64: the columns that count, clamped to [0, N]; optional */
    fv_selection out;
} fv_topk_args;

FV_API fv_status fv_topk_plan(const fv_topk_args *args, fv_plan *plan);
FV_API fv_status fv_topk(const fv_topk_args *args, void *work, size_t bytes, void *stream);

/* ---- Layouts ----
 *
 * Operators see flat tokens. These two turn batches and packed documents into key ranges and global ids. */

/* The keys that each query sees. Query i of segment b, which has Sk keys, sees the first
 *
 *     clamp(floor((q_causal_offsets[b] + i + 1) / ratio), 0, Sk)
 *
 * of them. Segments come from the two cu_seqlens tables or, without them, from the two seqlen fields. A row
 * outside every segment gets the empty range [0, 0). */
typedef struct {
    size_t size;
    fv_tensor cu_seqlens_q;     /* [B+1] int32 or int64: where each segment's queries start; optional */
    fv_tensor cu_seqlens_k;     /* [B+1] the same for its keys; given if and only if cu_seqlens_q is */
    fv_tensor q_causal_offsets; /* [B] int32 or int64: the position of each first query; optional, 0 */
    int64_t seqlen_q, seqlen_k; /* without tables: B = T / seqlen_q segments of these sizes */
    int64_t ratio;              /* tokens for each key; 0 means 1 */
    int32_t bidirectional;      /* nonzero: a query sees all of its segment's keys */
    fv_tensor starts, ends;     /* outputs [T] int32 */
} fv_key_ranges_args;

FV_API fv_status fv_key_ranges_plan(const fv_key_ranges_args *args, fv_plan *plan);
FV_API fv_status fv_key_ranges(const fv_key_ranges_args *args, void *work, size_t bytes, void *stream);

/* Moves each row's live ids to its front, in order, and fills the rest with -1. A slot is live when its
 * position is below lengths[t] and its global id is in [starts[t], ends[t]). */
typedef struct {
    size_t size;
    fv_tensor indices;     /* [T,K] int32 or int64 */
    fv_tensor lengths;     /* [T] int32 or int64, clamped to [0, K]; optional */
    fv_tensor starts;      /* [T] int32 or int64; optional, 0 by default */
    fv_tensor ends;        /* [T] int32 or int64; optional, FV_MAX_EXTENT by default */
    int32_t local;         /* nonzero: ids count from starts[t], and come out global */
    fv_tensor out_indices; /* output [T,K] int32 */
    fv_tensor out_lengths; /* output [T] int32 */
} fv_compact_indices_args;

FV_API fv_status fv_compact_indices_plan(const fv_compact_indices_args *args, fv_plan *plan);
FV_API fv_status fv_compact_indices(const fv_compact_indices_args *args, void *work, size_t bytes,
                                    void *stream);

#ifdef __cplusplus
}
#endif

#endif
