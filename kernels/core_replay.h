// The twin of the loop in autodist/capture/replay.py.
#pragma once

#include "core_dispatch.h"

namespace ad::core {

inline Ref run_ops(Object, Items arguments, Object) {
  const Ref context = call(current, {});
  const Object slots = arguments[1];
  const auto store = [=](Object slot, Object value) { checked(PyList_SetItem(slots, as_index(slot), Py_NewRef(value))); };
  for (Object op : Items(arguments[0])) {
    const Items fields(op), inputs(fields[2]), outputs(fields[3]);  // taped, bare, inputs, outputs, finished
    const Items needed(Step.needed(Step.require(fields[0])));
    Refs operands(inputs.size);
    bool tapes = false;
    for (Py_ssize_t i = 0; i < inputs.size; ++i) {
      operands.push(share(Items(slots)[as_index(inputs[i])]));
      tapes = tapes || (needed[i] == Py_True && node_of(operands[i]) != Py_None);
    }
    const Object step = tapes ? fields[0] : Step.require(fields[1]);
    const Ref results = run(context, step, Items(operands.data(), operands.size()));
    for (Py_ssize_t i = 0; i < outputs.size; ++i) store(outputs[i], Step.single(step) == Py_True ? Object(results) : Items(results)[i]);
    for (Object slot : Items(fields[4])) store(slot, Py_None);
  }
  return share(Py_None);
}

}  // namespace ad::core
