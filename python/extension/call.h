/* One call of the library: its argument struct, filled from Python objects, and its workspace. Functions that
 * return false or NULL have set a Python exception. */
#pragma once

#include "framework.h"
#include "operators.h"

typedef struct {
    const op_entry *op;
    PyObject *first;   /* the first tensor, whose device the call runs on */
    PyObject *untyped; /* the first tensor of a type that the library lacks */
    int32_t device;
    any_args args;
} call;

PyObject *raise_status(fv_status status);

const op_entry *find_op(PyObject *name);

/* `args` holds the operator's name and then, from position `skip`, its fields. None leaves a field zero, and
 * so does leaving it off the end. */
bool read_call(call *c, PyObject *const *args, Py_ssize_t count, Py_ssize_t skip);

bool plan_call(const call *c, fv_plan *plan);

/* Runs in the caller's workspace: a tensor of bytes. */
bool run_call_in(const call *c, PyObject *workspace);

/* Plans, and runs in a new workspace. */
bool run_call(const call *c);

/* The same with no plan, which would check the arguments a second time, if `bytes` are enough. */
bool run_call_with(const call *c, size_t bytes);
