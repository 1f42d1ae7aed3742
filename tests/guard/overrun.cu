// A small extension with planted mistakes, for the tests of --trace. It is both a Python module and a
// library for ctypes. It uses no header of torch, so it builds in seconds, and g++ builds its CPU half.
#include <Python.h>

#include <cmath>
#include <cstdint>

#ifdef __CUDACC__
__global__ void fill_rows(float* out, int64_t rows, int64_t stride) {
  int64_t row = blockIdx.x * int64_t{blockDim.x} + threadIdx.x;
  if (row < rows) out[row * stride] = 1;  // Nothing checks that `out` has so many.
}
#endif

extern "C" void fill(float* out, int64_t rows, int64_t stride) {
#ifdef __CUDACC__
  fill_rows<<<(rows + 255) / 256, 256>>>(out, rows, stride);  // No rows give an empty grid.
#else
  for (int64_t row = 0; row < rows; ++row) out[row * stride] = 1;
#endif
}

static float* data_of(PyObject* tensor) {
  PyObject* address = PyObject_CallMethod(tensor, "data_ptr", nullptr);
  if (!address) return nullptr;
  void* data = PyLong_AsVoidPtr(address);
  Py_DECREF(address);
  return static_cast<float*>(data);
}

static PyObject* fill_tensor(PyObject*, PyObject* args) {
  PyObject* tensor;
  long long rows, stride;
  if (!PyArg_ParseTuple(args, "OLL", &tensor, &rows, &stride)) return nullptr;
  float* data = data_of(tensor);
  if (!data) return nullptr;
  fill(data, rows, stride);
  Py_RETURN_NONE;
}

static PyObject* spoil_on_cpu(PyObject*, PyObject* tensor) {
  float* data = data_of(tensor);
  if (!data) return nullptr;
  data[0] = NAN;
  Py_RETURN_NONE;
}

static PyMethodDef functions[] = {
    {"fill", fill_tensor, METH_VARARGS, "fill(out, rows, stride)"},
    {"spoil", spoil_on_cpu, METH_O, "spoil(out)"},
    {},
};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "overrun", nullptr, 0, functions};

PyMODINIT_FUNC PyInit_overrun() { return PyModuleDef_Init(&module); }
