#include "call.h"

#include <string.h>

static PyObject *exception_for(fv_status status) {
    if (status == FV_INVALID) return PyExc_ValueError;
    return status == FV_UNSUPPORTED ? PyExc_NotImplementedError : PyExc_RuntimeError;
}

PyObject *raise_status(fv_status status) {
    PyErr_SetString(exception_for(status), fv_last_error());
    return NULL;
}

/* The library has no name for a type such as float64, so the tensor's own takes the place of its phrase. */
static bool succeeded(const call *c, fv_status status) {
    if (status == FV_OK) return true;
    const char *message = fv_last_error(), *phrase = strstr(message, "an unknown type");
    if (!phrase || !c->untyped) return raise_status(status) != NULL;
    PyObject *start = PyUnicode_FromStringAndSize(message, phrase - message);
    PyObject *dtype = start ? PyObject_GetAttrString(c->untyped, "dtype") : NULL;
    if (dtype) PyErr_Format(exception_for(status), "%U%S", start, dtype);
    Py_XDECREF(start);
    Py_XDECREF(dtype);
    return false;
}

static bool refuse_tensor(const call *c, const field *f, PyObject *tensor, const char *expected,
                          const char *attribute) {
    PyObject *found = PyObject_GetAttrString(tensor, attribute);
    if (found)
        PyErr_Format(PyExc_ValueError, "%s: %s must be %s, got %S", c->op->name, f->name, expected, found);
    Py_XDECREF(found);
    return false;
}

static bool read_tensor_field(call *c, const field *f, PyObject *value, fv_tensor *view) {
    if (!framework_view(value, view)) {
        if (!PyErr_ExceptionMatches(PyExc_RuntimeError)) return false;
        PyErr_Clear();
        return refuse_tensor(c, f, value, "a dense tensor with its own memory", "layout");
    }
    if (view->device == OTHER_DEVICE) return refuse_tensor(c, f, value, "on the CPU or a CUDA GPU", "device");
    if (!view->dtype && !c->untyped) c->untyped = value;
    if (!c->first) {
        c->first = value;
        c->device = view->device;
    }
    return true;
}

static bool read_int32(const field *f, PyObject *value, int32_t *to) {
    long long number = PyLong_AsLongLong(value);
    if (number < INT32_MIN || number > INT32_MAX)
        PyErr_Format(PyExc_ValueError, "%s must fit in 32 bits, got %lld", f->name, number);
    *to = (int32_t)number;
    return !PyErr_Occurred();
}

static bool read_field(call *c, const field *f, PyObject *value) {
    void *place = (char *)&c->args + f->offset;
    switch (f->kind) {
    case FIELD_TENSOR:
        return read_tensor_field(c, f, value, place);
    case FIELD_FLOAT:
        *(float *)place = (float)PyFloat_AsDouble(value);
        break;
    case FIELD_INT32:
        return read_int32(f, value, place);
    case FIELD_INT64:
        *(int64_t *)place = PyLong_AsLongLong(value);
        break;
    case FIELD_SIZE:
        *(size_t *)place = PyLong_AsSize_t(value);
        break;
    }
    return !PyErr_Occurred();
}

const op_entry *find_op(PyObject *name) {
    const char *text = PyUnicode_AsUTF8AndSize(name, NULL);
    if (!text) return NULL;
    for (const op_entry *const *op = op_entries; *op; op++)
        if (strcmp(text, (*op)->name) == 0) return *op;
    PyErr_Format(PyExc_ValueError, "foveal has no operator %R", name);
    return NULL;
}

bool read_call(call *c, PyObject *const *args, Py_ssize_t count, Py_ssize_t skip) {
    c->op = find_op(count ? args[0] : Py_None);
    if (!c->op) return false;
    c->first = c->untyped = NULL;
    c->device = FV_CPU;
    if (count < skip || count > skip + c->op->field_count) {
        PyErr_Format(PyExc_TypeError, "%s has %d fields, got %zd", c->op->name, c->op->field_count,
                     count - skip);
        return false;
    }
    memset(&c->args, 0, c->op->args_size);
    c->args.size = c->op->args_size;
    for (int i = 0; i < count - skip; i++)
        if (args[skip + i] != Py_None && !read_field(c, &c->op->fields[i], args[skip + i])) return false;
    return c->device != FV_CPU || framework_follow_threads();
}

bool plan_call(const call *c, fv_plan *plan) { return succeeded(c, c->op->plan(&c->args, plan)); }

static bool find_stream(const call *c, void **stream) {
    *stream = NULL;
    /* Memory that is only described belongs to no tensor library, and so to none of its streams. */
    return c->device == FV_CPU || PyTuple_Check(c->first) || framework_stream(c->device, stream);
}

static fv_status call_library(const call *c, void *work, size_t bytes, void *stream) {
    PyThreadState *thread = PyEval_SaveThread();
    fv_status status = c->op->run(&c->args, work, bytes, stream);
    PyEval_RestoreThread(thread);
    return status;
}

bool run_call_in(const call *c, PyObject *workspace) {
    fv_tensor work = {0};
    void *stream;
    return framework_view(workspace, &work) && find_stream(c, &stream) &&
           succeeded(c, call_library(c, work.data, (size_t)work.shape[0], stream));
}

/* Leaves the library's own failure in `status`, with no exception. */
static bool try_with(const call *c, size_t bytes, fv_status *status) {
    framework_loan work;
    void *stream;
    if (!find_stream(c, &stream)) return false;
    bool borrowed = framework_borrow(&work, bytes, c->first, c->device, stream);
    if (borrowed) *status = call_library(c, work.data, bytes, stream);
    return framework_give_back(&work) && borrowed;
}

bool run_call(const call *c) {
    fv_plan needs;
    fv_status status;
    return plan_call(c, &needs) && try_with(c, needs.workspace_bytes, &status) && succeeded(c, status);
}

bool run_call_with(const call *c, size_t bytes) {
    fv_status status;
    if (!try_with(c, bytes, &status)) return false;
    return status == FV_INVALID ? run_call(c) : succeeded(c, status); /* a refused call has done nothing */
}
