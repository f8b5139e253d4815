/* foveal._C: the functions and constants that Python sees. */
#include "call.h"
#include "replay.h"

static PyObject *plan(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    (void)module;
    call c;
    fv_plan result;
    if (!read_call(&c, args, count, 1) || !plan_call(&c, &result)) return NULL;
    return Py_BuildValue("sK", result.backend, (unsigned long long)result.workspace_bytes);
}

static PyObject *run(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    (void)module;
    call c;
    if (!read_call(&c, args, count, 2) || !(args[1] == Py_None ? run_call(&c) : run_call_in(&c, args[1])))
        return NULL;
    Py_RETURN_NONE;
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
    {"freeze", (PyCFunction)(void (*)(void))replay_freeze, METH_FASTCALL,
     "freeze(op, places, *fields) -> step"},
    {"replay", (PyCFunction)(void (*)(void))replay, METH_FASTCALL, "replay(book, otherwise, arguments)"},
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
