// The extension module autodist.backend.cpu._native. Outputs come first in every kernel's arguments,
// and autodist/backend/cpu/kernels.py is the only caller.
#include <cmath>
#include <limits>

#include "attention.h"
#include "binding.h"
#include "elementwise.h"
#include "product.h"
#include "rows.h"

namespace {

PyObject* set_threads(PyObject*, PyObject* count) {
  ad::pool.threads = std::max(1L, PyLong_AsLong(count));
  return PyErr_Occurred() ? nullptr : Py_NewRef(Py_None);
}

#define KERNEL(name) \
  {#name, (PyCFunction)(void (*)())ad::by_dtype<ad::cpu::name<float>, ad::cpu::name<double>>, METH_FASTCALL, nullptr}
#define ONE_KERNEL(name) {#name, (PyCFunction)(void (*)())ad::by_dtype<ad::cpu::name>, METH_FASTCALL, nullptr}

PyMethodDef methods[] = {
    KERNEL(adam),
    KERNEL(attention),
    KERNEL(attention_grad),
    KERNEL(column_sums),
    KERNEL(cross_entropy_grad),
    KERNEL(dropout),
    KERNEL(embedding_grad),
    KERNEL(exp_sum),
    KERNEL(gelu),
    KERNEL(gelu_grad),
    KERNEL(norm),
    KERNEL(norm_grad),
    KERNEL(normal_cdf),
    KERNEL(rand),
    KERNEL(randn),
    KERNEL(softmax),
    KERNEL(softmax_grad),
    ONE_KERNEL(copy_rows),
    ONE_KERNEL(linear),
    ONE_KERNEL(matmul),
    ONE_KERNEL(outer_sum),
    {"set_threads", set_threads, METH_O, nullptr},
    {},
};

PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_native", "Fused CPU kernels.", -1, methods};

}  // namespace

PyMODINIT_FUNC PyInit__native() {
  PyObject* module = PyModule_Create(&definition);
  const std::pair<const char*, bool> facts[] = {{"has_avx2", ad::has_avx2}, {"has_avx512", ad::has_avx512}};
  for (auto [name, holds] : facts) {
    if (module && PyModule_AddIntConstant(module, name, holds)) Py_CLEAR(module);
  }
  return module;
}
