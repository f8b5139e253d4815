/* Repeats what a kernel did for arguments of the same signature. _replay.py records it, and has the terms. */
#pragma once

#include <Python.h>

/* freeze(op, places, *fields): a step. Byte i of `places` says which of the arguments, and then of the
 * outputs, gives field i its address; 255 for none. */
PyObject *replay_freeze(PyObject *module, PyObject *const *args, Py_ssize_t count);

/* replay((kinds, recordings, record, compute), otherwise, arguments) gives
 *
 *     otherwise(*arguments)           unless all of them are plain
 *     compute(*arguments)             unless the first tensor is on the CPU or the current GPU
 *     the outputs of a replay         if recordings[signature] is a recording
 *     record(signature, arguments)    if it is anything else, or missing
 *
 * An argument is plain if its exact type is among its byte of `kinds`, and if a tensor, it simply holds its
 * elements, in a type and on a device that the library knows. */
PyObject *replay(PyObject *module, PyObject *const *args, Py_ssize_t count);
