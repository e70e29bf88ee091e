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

// Runs a ufunc's inner loop over the buffer of an operand, if nothing but `x`, which has no further
// use, holds that buffer, even weakly. `plan` is what `_overwriting` gave. Says whether it did.
inline bool overwrite(Object kernel, Items plan, Object x, Items parts) {
  const auto* ufunc = reinterpret_cast<PyUFuncObject*>(kernel);
  const Object target = parts[as_index(plan[0])];
  const Py_ssize_t loop = as_index(plan[1]);
  if (Py_REFCNT(x) != 2 || Py_REFCNT(target) != 2 || !ufunc->functions[loop]) return false;  // the caller holds each once more
  char* data[3];
  npy_intp steps[3], size = 1;
  auto* const out = reinterpret_cast<PyArrayObject*>(target);
  for (Py_ssize_t i = 0; i <= parts.size; ++i) {
    const Object part = i < parts.size ? parts[i] : target;
    auto* const array = reinterpret_cast<PyArrayObject*>(part);
    if (Object(Py_TYPE(part)) != plan[2] || !PyArray_ISCARRAY_RO(array)) return false;
    data[i] = PyArray_BYTES(array), steps[i] = PyArray_NDIM(array) ? as_index(plan[3]) : 0;
  }
  if (!PyArray_CHKFLAGS(out, NPY_ARRAY_OWNDATA | NPY_ARRAY_WRITEABLE) || reinterpret_cast<PyArrayObject_fields*>(out)->weakreflist) return false;
  for (int dim = 0; dim < PyArray_NDIM(out); ++dim) size *= PyArray_DIM(out, dim);
  PyThreadState* const released = size > 4096 ? PyEval_SaveThread() : nullptr;
  ufunc->functions[loop](data, &size, steps, ufunc->data ? ufunc->data[loop] : nullptr);
  if (released) PyEval_RestoreThread(released);
  return true;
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
        const Py_ssize_t at = plan == Py_None ? -1 : as_index(Items(plan)[0]);
        const Ref data = at >= 0 && overwrite(kernel, Items(plan), operands[at], parts) ? share(parts[at]) : call(kernel, parts);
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
