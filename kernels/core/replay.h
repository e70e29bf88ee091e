// The twin of the loop in autodist/transforms/capture/replay.py. Beside eager dispatch, it saves the look-up,
// converting constants, entering the kernels' context for every op, and most new tensors and buffers.
#pragma once

#include <optional>

#include "dispatch.h"
// Only NumPy's structs are used, and none of its functions.
#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#define NO_IMPORT
#include <numpy/ndarraytypes.h>
#include <numpy/ufuncobject.h>

namespace ad::core {

// Runs a ufunc's inner loop, and gives its result, or null. `plan` is what `_looping` gave. It writes
// over the buffer of `x` if that has no further use and nothing else holds it, even weakly. Else a
// small one is copied, which is quicker than calling the ufunc.
inline Ref looped(Object kernel, Items plan, Object x, Items parts) {
  const auto* ufunc = reinterpret_cast<PyUFuncObject*>(kernel);
  const Object target = parts[as_index(plan[0])];
  const Py_ssize_t loop = as_index(plan[1]);
  if (!ufunc->functions[loop]) return {};
  char* data[3];
  npy_intp steps[3], size = 1;
  for (Py_ssize_t i = 0; i <= parts.size; ++i) {
    const Object part = i < parts.size ? parts[i] : target;
    auto* const array = reinterpret_cast<PyArrayObject*>(part);
    if (Object(Py_TYPE(part)) != plan[2] || !PyArray_ISCARRAY_RO(array)) return {};
    data[i] = PyArray_BYTES(array), steps[i] = PyArray_NDIM(array) ? as_index(plan[3]) : 0;
  }
  auto* const array = reinterpret_cast<PyArrayObject*>(target);
  for (int dim = 0; dim < PyArray_NDIM(array); ++dim) size *= PyArray_DIM(array, dim);
  const bool is_large = size > 4096;
  const bool is_free = plan[4] == Py_True && Py_REFCNT(x) == 2 && Py_REFCNT(target) == 2 &&  // the caller holds each once more
                       PyArray_CHKFLAGS(array, NPY_ARRAY_OWNDATA | NPY_ARRAY_WRITEABLE) &&
                       !reinterpret_cast<PyArrayObject_fields*>(array)->weakreflist;
  if (is_large && !is_free) return {};
  Ref out = is_free ? share(target) : call_method(names.copy, {target});
  data[parts.size] = PyArray_BYTES(reinterpret_cast<PyArrayObject*>(Object(out)));
  PyThreadState* const released = is_large ? PyEval_SaveThread() : nullptr;
  ufunc->functions[loop](data, &size, steps, ufunc->data ? ufunc->data[loop] : nullptr);
  if (released) PyEval_RestoreThread(released);
  return out;
}

inline Ref run_ops(Object, Items arguments, Object) {
  const Ref context = call(current, {});
  const Items slots(arguments[1]);
  const auto swap = [&](Object slot, Ref value) { return own(std::exchange(slots.at(as_index(slot)), value.release())); };
  std::optional<Quiet> quiet;
  Ref spare;
  Object latest = nullptr, earlier = nullptr;  // tensors made here, to which nothing refers weakly
  for (Object op : Items(arguments[0])) {
    checked(PyErr_CheckSignals());  // Ctrl-C is otherwise seen only once Python code runs
    const Items fields(op), inputs(fields[2]), outputs(fields[3]), constants(fields[5]);  // as in `_Resolved`
    const Items needed(Step.needed(Step.require(fields[0])));
    {
      Refs operands(inputs.size);
      bool tapes = false, bare = true;
      for (Py_ssize_t i = 0; i < inputs.size; ++i) {
        operands.push(share(slots[as_index(inputs[i])]));
        bare = bare && (constants[i] != Py_None || is_bare(operands[i]));
        tapes = tapes || (needed[i] == Py_True && node_of(operands[i]) != Py_None);
      }
      const Object step = tapes ? fields[0] : Step.require(fields[1]);
      const bool single = Step.single(step) == Py_True;
      if (bare && single && !(tapes && drops_saves(context)) && runs_plainly(context, step)) {
        if (!quiet) quiet.emplace(context);
        Refs parts(inputs.size), marks(inputs.size + 1);
        marks.push(share(Step.digest(step)));
        for (Py_ssize_t i = 0; i < inputs.size; ++i) {
          parts.push(share(constants[i] == Py_None ? Tensor.data(operands[i]) : Items(constants[i])[0]));
          marks.push(share(constants[i] == Py_None ? Tensor.fingerprint(operands[i]) : Items(constants[i])[1]));
        }
        const Object kernel = Step.kernel(step), plan = Items(fields[6])[tapes];
        Ref data = plan == Py_None ? Ref() : looped(kernel, Items(plan), operands[as_index(Items(plan)[0])], parts);
        if (!data) data = call(kernel, parts);
        Ref made = Tensor.make(data, Items(Step.specs(step))[0], hash_of(tuple_of(marks)), Py_None, std::move(spare));
        if (const Object output = made; Step.recipe(step) != Py_None) tape(context, step, operands, Items(&output, 1));
        earlier = std::exchange(latest, made);
        swap(outputs[0], std::move(made));
      } else {
        quiet.reset(), latest = earlier = nullptr;
        const Ref results = run(context, step, operands);
        for (Py_ssize_t i = 0; i < outputs.size; ++i) swap(outputs[i], share(single ? Object(results) : Items(results)[i]));
      }
    }
    for (Object slot : Items(fields[4])) {
      Ref x = swap(slot, share(Py_None));
      if (x == earlier && Py_REFCNT(Object(x)) == 1) Tensor.data.set(x, Py_None), spare = std::move(x);
    }
  }
  return share(Py_None);
}

}  // namespace ad::core
