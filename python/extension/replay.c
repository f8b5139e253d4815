#include "replay.h"

#include <string.h>

#include "call.h"

enum { MAX_PLACES = 32, MAX_FIELDS = 48, MAX_WORDS = 320, NO_PLACE = 255 };

/* ---- Steps ---- */

typedef struct {
    call call; /* holds no Python object */
    size_t workspace_bytes;
    uint8_t places[MAX_FIELDS];
} step;

static const char STEP_NAME[] = "foveal.step";

static void free_step(PyObject *capsule) { PyMem_Free(PyCapsule_GetPointer(capsule, STEP_NAME)); }

PyObject *replay_freeze(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    (void)module;
    step s;
    fv_plan needs;
    if (!read_call(&s.call, args, count, 2) || !plan_call(&s.call, &needs)) return NULL;
    if (!PyBytes_Check(args[1]) || PyBytes_Size(args[1]) != count - 2 || s.call.op->field_count > MAX_FIELDS)
        return PyErr_Format(PyExc_TypeError, "freeze takes a byte for each of at most %d fields", MAX_FIELDS);
    s.call.first = s.call.untyped = NULL;
    s.workspace_bytes = needs.workspace_bytes;
    memset(s.places, NO_PLACE, sizeof s.places);
    memcpy(s.places, PyBytes_AsString(args[1]), (size_t)(count - 2));

    step *kept = PyMem_Malloc(sizeof s);
    if (!kept) return PyErr_NoMemory();
    *kept = s;
    PyObject *capsule = PyCapsule_New(kept, STEP_NAME, free_step);
    if (!capsule) PyMem_Free(kept);
    return capsule;
}

/* What differs between two calls of one signature. */
typedef struct {
    void *addresses[MAX_PLACES];
    Py_ssize_t count;
    PyObject *first; /* tensor */
    int32_t device;  /* the first tensor's, and that of the outputs */
    PyObject *allocator;
} places;

static bool run_step(PyObject *capsule, const places *at) {
    const step *s = PyCapsule_GetPointer(capsule, STEP_NAME);
    if (!s) return false;
    call c;
    memcpy(&c, &s->call, offsetof(call, args) + s->call.op->args_size);
    c.first = at->first;
    for (int i = 0; i < c.op->field_count; i++)
        if (s->places[i] < at->count)
            ((fv_tensor *)((char *)&c.args + c.op->fields[i].offset))->data = at->addresses[s->places[i]];
    return run_call_with(&c, s->workspace_bytes);
}

/* ---- Signatures ---- */

typedef struct {
    int64_t words[MAX_WORDS];
    size_t count;
} signature;

static bool append(signature *s, const void *data, size_t bytes) {
    size_t words = (bytes + 7) / 8;
    if (s->count + words > MAX_WORDS) return false;
    if (words) s->words[s->count + words - 1] = 0;
    memcpy(s->words + s->count, data, bytes);
    s->count += words;
    return true;
}

static bool append_word(signature *s, int64_t word) { return append(s, &word, sizeof word); }

static bool append_tensor(signature *s, PyObject *tensor, places *at) {
    enum { ALIGNMENT = 16 }; /* the most that the library asks of an input */
    fv_tensor t;
    if (!framework_plain_view(tensor, &t)) return false;
    if (!at->first) at->first = tensor, at->device = t.device;
    at->addresses[at->count] = t.data;
    uint8_t twin = 0; /* the first argument that starts there */
    while (at->addresses[twin] != t.data) twin++;
    const uint8_t form[] = {(uint8_t)t.dtype,
                            (uint8_t)t.device,
                            (uint8_t)(t.device >> 8),
                            (uint8_t)t.ndim,
                            (uint8_t)((uintptr_t)t.data % ALIGNMENT),
                            twin};
    bool fits = append(s, form, sizeof form);
    for (int axis = 0; axis < t.ndim; axis++)
        fits = fits && append_word(s, t.shape[axis]) && append_word(s, t.stride[axis]);
    return fits;
}

/* False for a value that is not plain. It may leave an exception. */
static bool append_value(signature *s, PyObject *value, int kind, places *at) {
    switch (kind) {
    case IS_NONE:
        return true;
    case IS_TENSOR:
        return append_tensor(s, value, at);
    case IS_INT: {
        int overflow;
        return append_word(s, PyLong_AsLongLongAndOverflow(value, &overflow)) && append_word(s, overflow);
    }
    case IS_FLOAT:
        return append(s, &(double){PyFloat_AsDouble(value)}, sizeof(double));
    case IS_BOOL:
    case IS_DTYPE: /* each is one object for ever */
        return append_word(s, (intptr_t)value);
    case IS_STR: {
        Py_ssize_t size;
        const char *text = PyUnicode_AsUTF8AndSize(value, &size);
        return text && append_word(s, size) && append(s, text, (size_t)size);
    }
    default:
        return false;
    }
}

static bool sign(signature *s, PyObject *allowed_kinds, PyObject *arguments, places *at) {
    const char *allowed = PyBytes_AsString(allowed_kinds);
    const Py_ssize_t count = PyTuple_Size(arguments);
    if (!allowed || count != PyBytes_Size(allowed_kinds) || count > MAX_PLACES) return false;
    uint8_t kinds[MAX_PLACES];
    for (; at->count < count; at->count++) {
        PyObject *value = PyTuple_GetItem(arguments, at->count);
        kinds[at->count] = (uint8_t)(framework_kind(value) & allowed[at->count]);
        if (!append_value(s, value, kinds[at->count], at)) return false;
    }
    return append(s, kinds, (size_t)count) && append_word(s, framework_is_deterministic());
}

/* ---- Recordings: (layouts of the outputs, steps, the type that holds the outputs or None) ---- */

static PyObject *new_outputs(PyObject *layouts, bool as_list, places *at) {
    const Py_ssize_t count = PyTuple_Size(layouts);
    if (at->count + count > MAX_PLACES)
        return PyErr_Format(PyExc_TypeError, "a recording has too many tensors");
    PyObject *outputs = as_list ? PyList_New(count) : PyTuple_New(count);
    for (Py_ssize_t i = 0; outputs && i < count; i++) {
        fv_tensor view;
        PyObject *tensor = PyObject_Call(at->allocator, PyTuple_GetItem(layouts, i), NULL);
        if (tensor && (as_list ? PyList_SetItem : PyTuple_SetItem)(outputs, i, tensor) == 0 &&
            framework_view(tensor, &view))
            at->addresses[at->count++] = view.data;
        else
            Py_CLEAR(outputs);
    }
    return outputs;
}

static PyObject *play(PyObject *recording, places *at) {
    PyObject *layouts, *steps, *holder;
    if (!PyArg_UnpackTuple(recording, "a recording", 3, 3, &layouts, &steps, &holder)) return NULL;
    if (at->device == FV_CPU && !framework_follow_threads()) return NULL;
    PyObject *outputs = new_outputs(layouts, holder == (PyObject *)&PyList_Type, at);
    for (Py_ssize_t i = 0; outputs && i < PyTuple_Size(steps); i++)
        if (!run_step(PyTuple_GetItem(steps, i), at)) Py_CLEAR(outputs);
    if (!outputs || holder != Py_None) return outputs;
    PyObject *only = PySequence_GetItem(outputs, 0);
    Py_DECREF(outputs);
    return only;
}

PyObject *replay(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    (void)module;
    PyObject *kinds, *recordings, *record, *compute;
    if (count != 3 || !PyTuple_Check(args[2]))
        return PyErr_Format(PyExc_TypeError, "replay takes a book, a function and a tuple");
    if (!PyArg_UnpackTuple(args[0], "a book", 4, 4, &kinds, &recordings, &record, &compute)) return NULL;

    signature s;
    places at = {0};
    s.count = 0;
    if (!sign(&s, kinds, args[2], &at) || !at.first) {
        PyErr_Clear(); /* the other way gives the better error */
        return PyObject_Call(args[1], args[2], NULL);
    }
    at.allocator = framework_allocator(at.device);
    if (!at.allocator) return PyErr_Occurred() ? NULL : PyObject_Call(compute, args[2], NULL);
    PyObject *key = PyBytes_FromStringAndSize((const char *)s.words, (Py_ssize_t)(s.count * sizeof *s.words));
    if (!key) return NULL;
    /* Another thread may drop the recording while the library runs. */
    PyObject *recording = Py_XNewRef(PyDict_GetItem(recordings, key));
    PyObject *result = recording && PyTuple_Check(recording)
                           ? play(recording, &at)
                           : PyObject_CallFunctionObjArgs(record, key, args[2], NULL);
    Py_XDECREF(recording);
    Py_DECREF(key);
    return result;
}
