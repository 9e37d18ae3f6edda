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
