/* foveal._C: fills an operator's argument struct from Python objects, and calls the library. */
#include "framework.h"

#include <string.h>

#include "operators.h"

typedef struct {
    const op_entry *op;
    any_args args;
    PyObject *first;   /* the first tensor, whose device the call runs on */
    PyObject *untyped; /* the first tensor of a type that the library lacks */
    int32_t device;
} call;

static PyObject *exception_for(fv_status status) {
    if (status == FV_INVALID) return PyExc_ValueError;
    return status == FV_UNSUPPORTED ? PyExc_NotImplementedError : PyExc_RuntimeError;
}

static PyObject *raise_status(fv_status status) {
    PyErr_SetString(exception_for(status), fv_last_error());
    return NULL;
}

/* The library has no name for a type such as float64, so the tensor's own takes the place of its phrase. */
static PyObject *raise_for_call(fv_status status, const call *c) {
    const char *message = fv_last_error(), *phrase = strstr(message, "an unknown type");
    if (!phrase || !c->untyped) return raise_status(status);
    PyObject *start = PyUnicode_FromStringAndSize(message, phrase - message);
    PyObject *dtype = start ? PyObject_GetAttrString(c->untyped, "dtype") : NULL;
    if (dtype) PyErr_Format(exception_for(status), "%U%S", start, dtype);
    Py_XDECREF(start);
    Py_XDECREF(dtype);
    return NULL;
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

static bool read_field(call *c, const field *f, PyObject *value) {
    void *place = (char *)&c->args + f->offset;
    switch (f->kind) {
    case FIELD_TENSOR:
        return read_tensor_field(c, f, value, place);
    case FIELD_FLOAT:
        *(float *)place = (float)PyFloat_AsDouble(value);
        break;
    case FIELD_INT32:
        *(int32_t *)place = (int32_t)PyLong_AsLong(value);
        break;
    case FIELD_INT64:
        *(int64_t *)place = PyLong_AsLongLong(value);
        break;
    case FIELD_SIZE:
        *(size_t *)place = PyLong_AsSize_t(value);
        break;
    }
    return !PyErr_Occurred();
}

static const op_entry *find_op(PyObject *name) {
    const char *text = PyUnicode_AsUTF8AndSize(name, NULL);
    if (!text) return NULL;
    for (const op_entry *const *op = op_entries; *op; op++)
        if (strcmp(text, (*op)->name) == 0) return *op;
    PyErr_Format(PyExc_ValueError, "foveal has no operator %R", name);
    return NULL;
}

/* `args` holds the operator's name and then, from position `skip`, its fields. None leaves a field zero, and
 * so does leaving it off the end. */
static bool read_call(call *c, PyObject *const *args, Py_ssize_t count, Py_ssize_t skip) {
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

static PyObject *plan(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    (void)module;
    call c;
    fv_plan result;
    if (!read_call(&c, args, count, 1)) return NULL;
    fv_status status = c.op->plan(&c.args, &result);
    if (status != FV_OK) return raise_for_call(status, &c);
    return Py_BuildValue("sK", result.backend, (unsigned long long)result.workspace_bytes);
}

static PyObject *run_in(const call *c, PyObject *workspace) {
    fv_tensor work = {0};
    void *stream = NULL;
    if (workspace && !framework_view(workspace, &work)) return NULL;
    /* Memory that is only described belongs to no tensor library, and so to none of its streams. */
    bool on_stream = c->device != FV_CPU && !PyTuple_Check(c->first);
    if (on_stream && !framework_stream(c->device, &stream)) return NULL;

    PyThreadState *thread = PyEval_SaveThread();
    fv_status status = c->op->run(&c->args, work.data, (size_t)work.shape[0], stream);
    PyEval_RestoreThread(thread);
    if (status != FV_OK) return raise_for_call(status, c);
    Py_RETURN_NONE;
}

static PyObject *run(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    (void)module;
    call c;
    if (!read_call(&c, args, count, 2)) return NULL;
    if (args[1] != Py_None) return run_in(&c, args[1]);

    fv_plan needs;
    fv_status status = c.op->plan(&c.args, &needs);
    if (status != FV_OK) return raise_for_call(status, &c);
    if (!needs.workspace_bytes) return run_in(&c, NULL);
    /* The allocator reuses memory in stream order, so the workspace may be freed while kernels still use it.
     */
    PyObject *workspace = framework_allocate(c.first, needs.workspace_bytes);
    PyObject *result = workspace ? run_in(&c, workspace) : NULL;
    Py_XDECREF(workspace);
    return result;
}

static PyObject *fields(PyObject *module, PyObject *name) {
    (void)module;
    const op_entry *op = find_op(name);
    PyObject *names = op ? PyList_New(op->field_count) : NULL;
    for (int i = 0; names && i < op->field_count; i++) {
        PyObject *text = PyUnicode_FromString(op->fields[i].name);
        if (!text || PyList_SetItem(names, i, text) != 0) Py_CLEAR(names);
    }
    return names;
}

static PyObject *gpu_count(PyObject *module, PyObject *unused) {
    (void)module, (void)unused;
    return PyLong_FromLong(fv_gpu_count());
}

static PyObject *describe_device(PyObject *module, PyObject *args) {
    (void)module;
    int device;
    fv_device_info info;
    if (!PyArg_ParseTuple(args, "i", &device) || !framework_follow_threads()) return NULL;
    fv_status status = fv_describe_device(device, &info);
    if (status != FV_OK) return raise_status(status);
    Py_ssize_t count = 0;
    while (info.backends[count]) count++;
    PyObject *backends = PyTuple_New(count);
    for (Py_ssize_t i = 0; backends && i < count; i++) {
        PyObject *text = PyUnicode_FromString(info.backends[i]);
        if (!text || PyTuple_SetItem(backends, i, text) != 0) Py_CLEAR(backends);
    }
    return Py_BuildValue("sNii", info.name, backends, info.capability, info.processors);
}

static PyMethodDef methods[] = {
    {"attach", framework_attach, METH_VARARGS,
     "Connects to the tensor library. True if DLPack's C table is used."},
    {"fields", fields, METH_O,
     "The names of an operator's fields, in the order that plan and run take them."},
    {"plan", (PyCFunction)(void (*)(void))plan, METH_FASTCALL,
     "plan(op, *fields) -> (backend, workspace bytes)"},
    {"run", (PyCFunction)(void (*)(void))run, METH_FASTCALL,
     "run(op, workspace or None to allocate it, *fields)"},
    {"plain", (PyCFunction)(void (*)(void))framework_plain, METH_FASTCALL, "plain(kinds, values)"},
    {"empty", (PyCFunction)(void (*)(void))framework_empty, METH_FASTCALL, "empty(like, dtype, *shape)"},
    {"gpu_count", gpu_count, METH_NOARGS, "The number of GPUs that this build can see."},
    {"describe_device", describe_device, METH_VARARGS,
     "(name, backends, capability, processors) of a device"},
    {NULL, NULL, 0, NULL}};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "foveal._C", .m_size = -1,
                                        .m_methods = methods};

PyMODINIT_FUNC PyInit__C(void) {
    static const struct {
        const char *name;
        long value;
    } constants[] = {{"CPU", FV_CPU},
                     {"OTHER_DEVICE", OTHER_DEVICE},
                     {"MAX_DIM", FV_MAX_DIM},
                     {"MAX_TOPK", FV_MAX_TOPK},
                     {"MAX_EXTENT", FV_MAX_EXTENT},
                     {"FLOAT32", FV_FLOAT32},
                     {"FLOAT16", FV_FLOAT16},
                     {"BFLOAT16", FV_BFLOAT16},
                     {"FLOAT8_E4M3", FV_FLOAT8_E4M3},
                     {"FLOAT8_E5M2", FV_FLOAT8_E5M2},
                     {"FLOAT8_E8M0", FV_FLOAT8_E8M0},
                     {"FLOAT4_E2M1X2", FV_FLOAT4_E2M1X2},
                     {"UINT8", FV_UINT8},
                     {"INT32", FV_INT32},
                     {"INT64", FV_INT64}};
    PyObject *module = PyModule_Create(&definition);
    if (module && PyModule_AddStringConstant(module, "VERSION", fv_version()) != 0) Py_CLEAR(module);
    for (size_t i = 0; module && i < sizeof constants / sizeof *constants; i++)
        if (PyModule_AddIntConstant(module, constants[i].name, constants[i].value) != 0) Py_CLEAR(module);
    return module;
}
