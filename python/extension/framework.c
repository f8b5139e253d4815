#include "framework.h"

#include <omp.h>

#include "dlpack_abi.h"

enum { MAX_AXES = sizeof((fv_tensor *)NULL)->shape / sizeof(int64_t) };

static struct {
    const dl_exchange_api *exchange; /* NULL in PyTorch versions from before the protocol */
    PyObject *describe, *current_stream, *thread_count;
    PyObject *tensor_type, *parameter_type, *dtype_type, *is_neg, *is_deterministic;
    PyObject *new_empty, *byte_type, *empty_on_cpu, *empty_on_gpu, *current_gpu, *take_block, *free_block;
    PyObject *owner; /* keeps all those alive */
} framework;

PyObject *framework_attach(PyObject *module, PyObject *args) {
    (void)module;
    PyObject *capsule;
    if (!PyArg_ParseTuple(args, "OOOO(OOOOO)(OOOOOOO)", &capsule, &framework.describe,
                          &framework.current_stream, &framework.thread_count, &framework.tensor_type,
                          &framework.parameter_type, &framework.dtype_type, &framework.is_neg,
                          &framework.is_deterministic, &framework.new_empty, &framework.byte_type,
                          &framework.empty_on_cpu, &framework.empty_on_gpu, &framework.current_gpu,
                          &framework.take_block, &framework.free_block))
        return NULL;
    Py_INCREF(args);
    Py_XDECREF(framework.owner);
    framework.owner = args;

    framework.exchange = NULL;
    if (PyCapsule_IsValid(capsule, "dlpack_exchange_api")) {
        const dl_exchange_api *api = PyCapsule_GetPointer(capsule, "dlpack_exchange_api");
        if (api->major == DL_MAJOR_VERSION && api->view) framework.exchange = api;
    }
    return PyBool_FromLong(framework.exchange != NULL);
}

static int32_t dtype_of(const dl_tensor *t) {
    static const struct {
        uint8_t code, bits;
        fv_dtype dtype;
    } types[] = {{DL_BFLOAT, 16, FV_BFLOAT16},
                 {DL_INT, 32, FV_INT32},
                 {DL_FLOAT, 32, FV_FLOAT32},
                 {DL_FLOAT, 16, FV_FLOAT16},
                 {DL_INT, 64, FV_INT64},
                 {DL_FLOAT8_E4M3FN, 8, FV_FLOAT8_E4M3},
                 {DL_FLOAT8_E5M2, 8, FV_FLOAT8_E5M2},
                 {DL_FLOAT8_E8M0FNU, 8, FV_FLOAT8_E8M0},
                 {DL_UINT, 8, FV_UINT8}};
    /* With two lanes the shape counts bytes, as ours does. With one it would count values. */
    if (t->type_code == DL_FLOAT4_E2M1FN)
        return t->type_bits == 4 && t->type_lanes == 2 ? FV_FLOAT4_E2M1X2 : 0;
    for (size_t i = 0; i < sizeof types / sizeof *types; i++)
        if (t->type_code == types[i].code && t->type_bits == types[i].bits && t->type_lanes == 1)
            return (int32_t)types[i].dtype;
    return 0;
}

static int32_t device_of(const dl_tensor *t) {
    if (t->device_type == DL_CPU || t->device_type == DL_PINNED_CPU) return FV_CPU;
    return t->device_type == DL_CUDA ? t->device_index : OTHER_DEVICE;
}

static bool read_dlpack(PyObject *object, fv_tensor *view) {
    dl_tensor t;
    if (framework.exchange->view(object, &t) != 0) return false;
    view->data = t.data ? (char *)t.data + t.byte_offset : NULL;
    view->dtype = dtype_of(&t);
    view->device = device_of(&t);
    view->ndim = t.ndim;
    for (int axis = 0; axis < t.ndim && axis < MAX_AXES; axis++) {
        view->shape[axis] = t.shape[axis];
        view->stride[axis] = t.strides[axis];
    }
    return true;
}

static bool read_axes(PyObject *tuple, int32_t count, int64_t *values) {
    for (int axis = 0; axis < count && axis < MAX_AXES; axis++) {
        PyObject *item = PyTuple_GetItem(tuple, axis);
        if (!item) return false;
        values[axis] = PyLong_AsLongLong(item);
        if (PyErr_Occurred()) return false;
    }
    return true;
}

static bool read_description(PyObject *description, fv_tensor *view) {
    PyObject *address, *shape, *strides;
    if (!PyArg_ParseTuple(description, "OiiO!O!", &address, &view->dtype, &view->device, &PyTuple_Type,
                          &shape, &PyTuple_Type, &strides))
        return false;
    view->data = PyLong_AsVoidPtr(address);
    view->ndim = (int32_t)PyTuple_Size(shape);
    return !PyErr_Occurred() && read_axes(shape, view->ndim, view->shape) &&
           read_axes(strides, view->ndim, view->stride);
}

static bool read_tensor(PyObject *object, fv_tensor *view) {
    if (framework.exchange) {
        if (read_dlpack(object, view)) return true;
        /* DLPack cannot express every type and device. The description can, and gives the better error. */
        PyErr_Clear();
    }
    PyObject *description = PyObject_CallFunctionObjArgs(framework.describe, object, NULL);
    bool read = description && read_description(description, view);
    Py_XDECREF(description);
    return read;
}

bool framework_view(PyObject *object, fv_tensor *view) {
    if (!(PyTuple_Check(object) ? read_description(object, view) : read_tensor(object, view))) return false;
    /* To the library, no axes means absent. A scalar must be refused for its shape, not ignored. */
    if (view->ndim == 0) view->ndim = -1;
    return true;
}

int framework_kind(PyObject *value) {
    PyObject *type = (PyObject *)Py_TYPE(value);
    if (value == Py_None) return IS_NONE;
    if (type == framework.tensor_type || type == framework.parameter_type) return IS_TENSOR;
    if (PyLong_CheckExact(value)) return IS_INT;
    if (PyFloat_CheckExact(value)) return IS_FLOAT;
    if (PyBool_Check(value)) return IS_BOOL;
    if (PyUnicode_CheckExact(value)) return IS_STR;
    return type == framework.dtype_type ? IS_DTYPE : 0;
}

/* Releases `flag`. */
static bool is_false(PyObject *flag) {
    bool result = flag == Py_False;
    Py_XDECREF(flag);
    return result;
}

/* Autograd's efficient zeros have none, and only the dispatcher fills them in. */
static bool has_memory(const fv_tensor *view) {
    for (int axis = 0; axis < view->ndim; axis++)
        if (view->shape[axis] == 0) return true;
    return view->data != NULL;
}

bool framework_plain_view(PyObject *tensor, fv_tensor *view) {
    return read_tensor(tensor, view) && view->dtype && view->device != OTHER_DEVICE &&
           view->ndim <= MAX_AXES && has_memory(view) &&
           is_false(PyObject_CallFunctionObjArgs(framework.is_neg, tensor, NULL));
}

bool framework_is_deterministic(void) { return !is_false(PyObject_CallNoArgs(framework.is_deterministic)); }

bool framework_stream(int32_t device, void **stream) {
    if (framework.exchange) return framework.exchange->current_stream(DL_CUDA, device, stream) == 0;
    PyObject *handle = PyObject_CallFunction(framework.current_stream, "i", device);
    if (!handle) return false;
    *stream = PyLong_AsVoidPtr(handle);
    Py_DECREF(handle);
    return !PyErr_Occurred();
}

/* The count is a setting of each thread in each OpenMP runtime, and PyTorch's runtime may not be ours. */
bool framework_follow_threads(void) {
    PyObject *count = PyObject_CallNoArgs(framework.thread_count);
    if (!count) return false;
    long threads = PyLong_AsLong(count);
    Py_DECREF(count);
    if (threads > 0) omp_set_num_threads((int)threads);
    return !PyErr_Occurred();
}

static bool is_current_gpu(int32_t device) {
    PyObject *current = PyObject_CallNoArgs(framework.current_gpu);
    bool same = current && PyLong_AsLong(current) == device;
    Py_XDECREF(current);
    return same;
}

PyObject *framework_allocator(int32_t device) {
    if (device == FV_CPU) return framework.empty_on_cpu;
    return device >= 0 && is_current_gpu(device) ? framework.empty_on_gpu : NULL;
}

/* NULL unless the extents are plain numbers whose product fits. It may leave an exception. */
static PyObject *contiguous_strides(PyObject *const *extents, Py_ssize_t ndim) {
    PyObject *strides = PyTuple_New(ndim);
    long long step = 1;
    for (Py_ssize_t axis = ndim - 1; strides && axis >= 0; axis--) {
        long long extent = PyLong_CheckExact(extents[axis]) ? PyLong_AsLongLong(extents[axis]) : -1;
        PyObject *stride = extent < 0 ? NULL : PyLong_FromLongLong(step);
        if (!stride || PyTuple_SetItem(strides, axis, stride) != 0 ||
            __builtin_mul_overflow(step, extent ? extent : 1, &step))
            Py_CLEAR(strides);
    }
    return strides;
}

static PyObject *allocate(PyObject *allocator, PyObject *like, PyObject *dtype, PyObject *const *extents,
                          Py_ssize_t ndim) {
    PyObject *shape = PyTuple_New(ndim);
    if (!shape) return NULL;
    for (Py_ssize_t axis = 0; axis < ndim; axis++) PyTuple_SetItem(shape, axis, Py_NewRef(extents[axis]));
    PyObject *strides = allocator ? contiguous_strides(extents, ndim) : NULL, *tensor;
    if (strides) {
        tensor = PyObject_CallFunctionObjArgs(allocator, shape, strides, dtype, NULL);
    } else {
        PyErr_Clear(); /* the ordinary way gives the better error */
        tensor = PyObject_CallFunctionObjArgs(framework.new_empty, like, dtype, shape, NULL);
    }
    Py_XDECREF(strides);
    Py_DECREF(shape);
    return tensor;
}

PyObject *framework_empty(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    (void)module;
    if (count < 2) return PyErr_Format(PyExc_TypeError, "empty takes a tensor, a type and extents");
    fv_tensor like;
    bool real = framework_kind(args[0]) == IS_TENSOR && read_tensor(args[0], &like);
    return allocate(real ? framework_allocator(like.device) : NULL, args[0], args[1], args + 2, count - 2);
}

static bool borrow_block(framework_loan *loan, PyObject *size, void *stream) {
    PyObject *handle = PyLong_FromVoidPtr(stream);
    loan->block = handle ? PyObject_CallFunctionObjArgs(framework.take_block, size, handle, NULL) : NULL;
    Py_XDECREF(handle);
    if (loan->block) loan->data = PyLong_AsVoidPtr(loan->block);
    return loan->block != NULL;
}

static bool borrow_tensor(framework_loan *loan, PyObject *size, PyObject *allocator, PyObject *like) {
    fv_tensor view;
    loan->tensor = allocate(allocator, like, framework.byte_type, &size, 1);
    if (!loan->tensor || !read_tensor(loan->tensor, &view)) return false;
    loan->data = view.data;
    return true;
}

bool framework_borrow(framework_loan *loan, size_t bytes, PyObject *like, int32_t device, void *stream) {
    *loan = (framework_loan){0};
    if (!bytes) return true;
    PyObject *size = PyLong_FromSize_t(bytes);
    if (!size) return false;
    PyObject *allocator = framework_kind(like) == IS_TENSOR ? framework_allocator(device) : NULL;
    bool borrowed = allocator && device != FV_CPU ? borrow_block(loan, size, stream)
                                                  : borrow_tensor(loan, size, allocator, like);
    Py_DECREF(size);
    return borrowed;
}

bool framework_give_back(framework_loan *loan) {
    Py_XDECREF(loan->tensor);
    if (!loan->block) return true;
    PyObject *result = PyObject_CallFunctionObjArgs(framework.free_block, loan->block, NULL);
    Py_DECREF(loan->block);
    Py_XDECREF(result);
    return result != NULL;
}
