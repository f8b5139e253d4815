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

/* plain(kinds, values): whether each value's exact type is among its byte of `kinds`, and each tensor among
 * them simply holds its elements: it is neither a meta tensor nor a view whose negation is pending. */
PyObject *framework_plain(PyObject *module, PyObject *const *args, Py_ssize_t count);

bool framework_stream(int32_t device, void **stream);

/* Gives this thread's OpenMP regions the tensor library's thread count. */
bool framework_follow_threads(void);

/* empty(like, dtype, *shape): a new contiguous tensor on the device of `like`, with any contents. */
PyObject *framework_empty(PyObject *module, PyObject *const *args, Py_ssize_t count);

/* A new tensor of so many bytes on the device of `like`. */
PyObject *framework_allocate(PyObject *like, size_t bytes);
