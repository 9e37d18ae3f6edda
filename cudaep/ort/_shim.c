/* The library that onnxruntime loads. Every function that it is given is a numbered thunk, which calls Python.
 *
 * ctypes' own callbacks would not do. Ctrl-C can raise at a callback's first instruction, before any `try`, and ctypes
 * then returns garbage; and onnxruntime releases objects after the interpreter has gone.
 *
 * It needs no header, because Python fills in `cudaep_host`. Every callback takes at most seven integers or pointers,
 * and on the 64-bit ABIs a function may be called with fewer than it declares. */

typedef unsigned long long word;

#define THUNKS 128
#define ATTEMPTS 8
#define ORT_FAIL 1
#define PARAMETERS word a, word b, word c, word d, word e, word f, word g
#define ARGUMENTS a, b, c, d, e, f, g

struct {
  int (*Py_IsInitialized)(void);
  int (*PyGILState_Ensure)(void);
  void (*PyGILState_Release)(int);
  void *(*PyObject_CallFunction)(void *, const char *, ...);
  word (*PyLong_AsUnsignedLongLongMask)(void *);
  void (*PyErr_Fetch)(void **, void **, void **);
  void (*PyErr_Restore)(void *, void *, void *);
  void (*PyErr_NormalizeException)(void **, void **, void **);
  int (*PyException_SetTraceback)(void *, void *);
  void (*Py_DecRef)(void *);
  void *recover;
  word (*CreateStatus)(int, const char *);
} cudaep_host;

/* A thunk without a function gives `constant`. */
struct thunk {
  void *function;
  word arity, gives_status, constant;
} cudaep_thunks[THUNKS];

static word enter(word number, PARAMETERS) {
  const struct thunk *thunk = &cudaep_thunks[number];
  void *result = 0, *earlier[3], *error[3];
  word value = 0;
  if (!thunk->function) return thunk->constant;
  if (cudaep_host.Py_IsInitialized()) {
    int gil = cudaep_host.PyGILState_Ensure();
    cudaep_host.PyErr_Fetch(earlier, earlier + 1, earlier + 2);
    result = cudaep_host.PyObject_CallFunction(thunk->function, &"KKKKKKK"[7 - thunk->arity], ARGUMENTS);
    for (int attempt = 0; !result && attempt < ATTEMPTS; attempt++) {
      cudaep_host.PyErr_Fetch(error, error + 1, error + 2);
      cudaep_host.PyErr_NormalizeException(error, error + 1, error + 2);
      if (error[2]) cudaep_host.PyException_SetTraceback(error[1], error[2]);
      result = cudaep_host.PyObject_CallFunction(cudaep_host.recover, "KOKKKKKKK", number, error[1], ARGUMENTS);
      for (int k = 0; k < 3; k++) cudaep_host.Py_DecRef(error[k]);
    }
    if (result) value = cudaep_host.PyLong_AsUnsignedLongLongMask(result);
    cudaep_host.Py_DecRef(result);
    cudaep_host.PyErr_Restore(earlier[0], earlier[1], earlier[2]);
    cudaep_host.PyGILState_Release(gil);
  }
  if (result || !thunk->gives_status || !cudaep_host.CreateStatus) return value;
  return cudaep_host.CreateStatus(ORT_FAIL, "cudaep: Python is shutting down, or is out of stack or memory");
}

#define EIGHT(X, n) X(n##0) X(n##1) X(n##2) X(n##3) X(n##4) X(n##5) X(n##6) X(n##7)
#define SIXTY_FOUR(X, n) \
  EIGHT(X, n##0) EIGHT(X, n##1) EIGHT(X, n##2) EIGHT(X, n##3) EIGHT(X, n##4) EIGHT(X, n##5) EIGHT(X, n##6) EIGHT(X, n##7)
#define EACH_IN_OCTAL(X) SIXTY_FOUR(X, 00) SIXTY_FOUR(X, 01)
#define DEFINE(n) static word thunk##n(PARAMETERS) { return enter(n, ARGUMENTS); }
#define LIST(n) thunk##n,

EACH_IN_OCTAL(DEFINE)
word (*const cudaep_entries[THUNKS])(PARAMETERS) = {EACH_IN_OCTAL(LIST)};

word CreateEpFactories(PARAMETERS) { return enter(0, ARGUMENTS); }
word ReleaseEpFactory(PARAMETERS) { return enter(1, ARGUMENTS); }
word RegisterCustomOps(PARAMETERS) { return enter(2, ARGUMENTS); }

/* The word before an object's struct. It can be asked for even when Python has gone. */
word cudaep_identity(const word *object) { return object[-1]; }

/* A fused node's operands in host memory, as NumPy's arrays. Through ctypes they would be most of a short run's time.
 *
 * Python calls these with the GIL, and fills in `cudaep_operands`. They do only the usual case. Whatever they decline,
 * Python does again by itself, which is also how an error gets its words. */

#define ELEMENT_TYPES 64
#define PY_EQ 2
#define PYBUF_ND 0x8
#define PYBUF_WRITE 0x200

struct buffer { /* Py_buffer, of the stable ABI */
  void *data, *owner;
  word size, item_size;
  int is_read_only, rank;
  void *format, *shape, *strides, *suboffsets, *internal;
};

struct {
  void *(*PyList_New)(word);
  void *(*PyList_GetItem)(void *, word);
  int (*PyList_SetItem)(void *, word, void *);
  void *(*PyTuple_New)(word);
  int (*PyTuple_SetItem)(void *, word, void *);
  void *(*PyLong_FromUnsignedLongLong)(word);
  void *(*PyMemoryView_FromMemory)(void *, word, int);
  void *(*PyObject_GetAttr)(void *, void *);
  int (*PyObject_RichCompareBool)(void *, void *, int);
  int (*PyObject_GetBuffer)(void *, struct buffer *, int);
  void (*PyBuffer_Release)(struct buffer *);
  void (*PyErr_Clear)(void);
  word (*KernelContext_GetInput)(word, word, word *);
  word (*KernelContext_GetOutput)(word, word, void *, word, word *);
  word (*GetTensorElementTypeAndShapeDataReference)(word, unsigned *, word **, word *);
  word (*GetTensorData)(word, void **);
  word (*GetTensorSizeInBytes)(word, word *);
  void (*ReleaseStatus)(word);
  void *ndarray, *dtype_name, *dtypes[ELEMENT_TYPES];
} cudaep_operands;

#define API cudaep_operands

struct tensor {
  void *dtype, *data;
  word *shape, rank, size;
};

static int succeeds(word status) {
  if (status) API.ReleaseStatus(status);
  return !status;
}

static int read_tensor(word value, struct tensor *x) {
  unsigned code;
  return value && succeeds(API.GetTensorElementTypeAndShapeDataReference(value, &code, &x->shape, &x->rank)) &&
         code < ELEMENT_TYPES && (x->dtype = API.dtypes[code]) && succeeds(API.GetTensorData(value, &x->data)) &&
         succeeds(API.GetTensorSizeInBytes(value, &x->size)) && (x->data || !x->size);
}

static void *view(const struct tensor *x) {
  static word nothing;
  void *memory = API.PyMemoryView_FromMemory(x->size ? x->data : &nothing, x->size, PYBUF_WRITE);
  void *shape = memory ? API.PyTuple_New(x->rank) : 0, *extent = shape, *array = 0;
  for (word axis = 0; extent && axis < x->rank; axis++)
    if ((extent = API.PyLong_FromUnsignedLongLong(x->shape[axis]))) API.PyTuple_SetItem(shape, axis, extent);
  if (extent) array = cudaep_host.PyObject_CallFunction(API.ndarray, "OOO", shape, x->dtype, memory);
  cudaep_host.Py_DecRef(shape);
  cudaep_host.Py_DecRef(memory);
  return array;
}

/* A list of views of the inputs, or an empty one. */
void *cudaep_view_inputs(word context, word count) {
  void *arrays = API.PyList_New(count);
  for (word k = 0, value; arrays && k < count; k++) {
    struct tensor x;
    void *array = succeeds(API.KernelContext_GetInput(context, k, &value)) && read_tensor(value, &x) ? view(&x) : 0;
    if (!array) {
      API.PyErr_Clear();
      cudaep_host.Py_DecRef(arrays);
      return API.PyList_New(0);
    }
    API.PyList_SetItem(arrays, k, array);
  }
  return arrays;
}

static int copy_output(word context, word index, void *array, word most_bytes) {
  struct buffer source;
  struct tensor x;
  word value;
  if (!array || API.PyObject_GetBuffer(array, &source, PYBUF_ND)) return 0;
  void *dtype = API.PyObject_GetAttr(array, API.dtype_name);
  int fits = dtype && source.size <= most_bytes &&
             succeeds(API.KernelContext_GetOutput(context, index, source.shape, source.rank, &value)) &&
             read_tensor(value, &x) && x.size == source.size &&
             API.PyObject_RichCompareBool(x.dtype, dtype, PY_EQ) == 1;
  if (fits && x.size) __builtin_memmove(x.data, source.data, x.size);
  cudaep_host.Py_DecRef(dtype);
  API.PyBuffer_Release(&source);
  return fits;
}

/* Copies a list of contiguous arrays to the outputs, and says how many it has done. */
word cudaep_copy_outputs(word context, void *arrays, word count, word most_bytes) {
  word done = 0;
  while (done < count && copy_output(context, done, API.PyList_GetItem(arrays, done), most_bytes)) done++;
  API.PyErr_Clear();
  return done;
}
