/* What the extension asks of the tensor library: views of tensors, streams, threads and memory. Functions
 * that return false or NULL have set a Python exception. */
#pragma once

#include <Python.h>
#include <stdbool.h>

#include "foveal/base.h"

/* The device of a tensor that is neither on the CPU nor on a CUDA GPU. */
#define OTHER_DEVICE (-2)

/* attach(exchange_api, describe, current_stream, thread_count, types, memory), once, before any other call.
 */
PyObject *framework_attach(PyObject *module, PyObject *args);

/* `object` is a tensor, or a tuple (address, fv_dtype, device, shape, strides). A type that the library lacks
 * becomes 0. */
bool framework_view(PyObject *object, fv_tensor *view);

/* The kinds of value that an operator takes, as in _shortcut.py. */
enum { IS_NONE = 1, IS_TENSOR = 2, IS_INT = 4, IS_FLOAT = 8, IS_BOOL = 16, IS_STR = 32, IS_DTYPE = 64 };

/* 0 for a subclass, or any other type. */
int framework_kind(PyObject *value);

/* False, with or without an exception, unless the library can take the tensor's memory for its elements. It
 * cannot if the tensor is sparse, say, or a view whose negation is pending. */
bool framework_plain_view(PyObject *tensor, fv_tensor *view);

bool framework_is_deterministic(void);

bool framework_stream(int32_t device, void **stream);

/* Gives this thread's OpenMP regions the tensor library's thread count. */
bool framework_follow_threads(void);

/* empty(like, dtype, *shape): a new contiguous tensor on the device of `like`, with any contents. */
PyObject *framework_empty(PyObject *module, PyObject *const *args, Py_ssize_t count);

/* A function of (shape, strides, dtype) that makes tensors on a device. NULL, with or without an exception,
 * unless that is the CPU or the current GPU. */
PyObject *framework_allocator(int32_t device);

/* Memory for the length of a call. On the current GPU it is a bare block, which is quicker than a tensor. */
typedef struct {
    void *data;
    PyObject *block, *tensor; /* one of them, or neither for no bytes */
} framework_loan;

/* Beside `like`, which is on `device`, for work on that device's current stream. Even a loan that fails is
 * given back. The allocator reuses memory in stream order, so that may happen while kernels still use it. */
bool framework_borrow(framework_loan *loan, size_t bytes, PyObject *like, int32_t device, void *stream);
bool framework_give_back(framework_loan *loan);
