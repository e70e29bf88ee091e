// Twins of the functions in autodist/core/dispatch.py. Each covers the usual call, and leaves the
// rest to the Python function, which is its first argument.
#pragma once

#include <cmath>

#include "objects.h"

namespace ad::core {

// Whether this is a Python number whose token is its type.
inline bool is_ordinary(Object x) {
  if (PyFloat_CheckExact(x)) return 1e-30 < std::fabs(PyFloat_AS_DOUBLE(x)) && std::fabs(PyFloat_AS_DOUBLE(x)) < 1e30;
  int overflow;
  return PyLong_CheckExact(x) && PyLong_AsLongAndOverflow(x, &overflow) && !overflow;
}

inline Ref hash_of(Object value) {
  const Py_hash_t hash = PyObject_Hash(value);
  return own(hash == -1 ? nullptr : PyLong_FromSsize_t(hash));
}

inline Ref mark_of_scalar(Object x) {
  static const Object three = PyLong_FromLong(3);
  return is_ordinary(x) ? hash_of(own(PyNumber_Multiply(x, three))) : call(scalar_mark, {x});
}

// Whether this is a tensor that runs no Python code when it is read.
inline bool is_bare(Object x) {
  return Tensor.is(x) || (Tensor.covers(x) && Tensor.spec.in(x) && attribute(Object(Py_TYPE(x)), names.data) == Tensor.reads_data);
}

// Whether the modes may take a saved buffer off the tape.
inline bool drops_saves(Object context) { return on_save(context) != Py_None || truth(rebuilds(context)); }

// `saved`.
inline Ref wrapped(Object context, Object x) {
  if (!Tensor.covers(x)) return share(x);
  if (!is_bare(x) || on_save(context) != Py_None || find(rebuilds(context), Tensor.fingerprint(x))) return call(saved, {x});
  Ref wrapper = TensorWrapper.blank();
  TensorWrapper.data.set(wrapper, Tensor.data(x));
  TensorWrapper.spec.set(wrapper, Tensor.spec(x));
  TensorWrapper.fingerprint.set(wrapper, Tensor.fingerprint(x));
  TensorWrapper.node.set(wrapper, Tensor.node(x));
  TensorWrapper.rebuild.set(wrapper, Py_None);
  return wrapper;
}

inline void tape(Object context, Object step, Items operands, Items outputs) {
  const Object recipe = Step.recipe(step), specs = Step.taped_specs(step);
  const Items saves(Recipe.saves(recipe)), needed(Step.needed(step));
  Refs values(saves.size), parents(operands.size);
  for (Object position : saves) {
    const Py_ssize_t at = as_index(position);
    values.push(wrapped(context, at < operands.size ? operands[at] : outputs[at - operands.size]));
  }
  for (Py_ssize_t i = 0; i < operands.size; ++i) parents.push(needed[i] == Py_True ? node_of(operands[i]) : share(Py_None));
  const Ref node = OpNode.blank();
  Node.order.set(node, own(PyIter_Next(Context.tape_order(context))));
  Node.spec.set(node, Items(specs)[0]);
  Node.parents.set(node, tuple_of(parents));
  Node.hooks.set(node, Py_None);
  OpNode.recipe.set(node, recipe);
  OpNode.saved.set(node, tuple_of(values));
  OpNode.specs.set(node, specs);
  OpNode.linear.set(node, Recipe.linear(recipe));
  OpNode.forwards.set(node, Recipe.forwards(recipe));
  Tensor.node.set(outputs[0], node);
}

// Enters a copy of the context variables under which kernels run.
class Quiet {
 public:
  explicit Quiet(Object context) : variables_(own(PyContext_Copy(Context.quiet(context)))) { checked(PyContext_Enter(variables_)); }
  ~Quiet() { PyContext_Exit(variables_); }

 private:
  Ref variables_;
};

inline bool runs_plainly(Object context, Object step) { return Step.plain(step) == Py_True && !Items(Context.op_observers(context)).size; }

// `run_step`.
inline Ref run(Object context, Object step, Items operands) {
  const auto in_python = [&] { return call(run_step, {context, step, tuple_of(operands)}); };
  if (!runs_plainly(context, step)) return in_python();
  Refs parts(operands.size), marks(operands.size + 1);
  marks.push(share(Step.digest(step)));
  for (Object x : operands) {
    const bool is_tensor = Tensor.covers(x);
    if (!is_tensor && x != Py_None && !PyFloat_CheckExact(x) && !PyLong_Check(x)) return in_python();  // perhaps a tensor's proxy
    parts.push(is_tensor ? part_of(x) : share(x));
    marks.push(is_tensor ? share(Tensor.fingerprint(x)) : mark_of_scalar(x));
  }
  const Ref data = (Quiet(context), call(Step.kernel(step), parts));
  Ref mark = hash_of(tuple_of(marks));

  const bool single = Step.single(step) == Py_True;
  const Items specs(Step.specs(step));
  Refs outputs(specs.size);
  for (Py_ssize_t i = 0; i < specs.size; ++i) {
    static const Object one = PyLong_FromLong(1);
    if (i) mark = own(PyNumber_Add(mark, one));
    outputs.push(Tensor.make(single ? Object(data) : Items(data)[i], specs[i], mark));
  }
  if (Step.recipe(step) != Py_None) tape(context, step, operands, outputs);
  return single ? share(outputs[0]) : tuple_of(outputs);
}

// The step that the cache holds for this call, if it holds one.
inline Ref cached_step(Object context, Object op, Items operands, Object keywords) {
  const Py_ssize_t attrs = keywords ? PyTuple_GET_SIZE(keywords) : 0;
  const bool taping = truth(grad_enabled(context));
  if (taping && operands.size > 64) return {};
  Refs key(operands.size + attrs + 2);
  key.push(share(op));
  unsigned long long mask = 0;
  for (Object x : operands) {
    mask += mask;
    if (Tensor.covers(x)) {
      if (!Tensor.spec.in(x)) return {};
      key.push(share(Tensor.spec(x)));
      mask += taping && Tensor.node(x) != Py_None;
    } else if (x == Py_None || is_ordinary(x)) {
      key.push(share(x == Py_None ? x : Object(Py_TYPE(x))));
    } else if (PyFloat_CheckExact(x) || PyLong_CheckExact(x) || PyBool_Check(x)) {
      key.push(call(scalar_token, {x}));
    } else {
      return {};
    }
  }
  key.push(own(PyLong_FromUnsignedLongLong(mask)));
  for (Py_ssize_t i = 0; i < attrs; ++i) key.push(own(PyTuple_Pack(2, PyTuple_GET_ITEM(keywords, i), operands.items[operands.size + i])));
  const Ref cache = share(Context.cache(context));  // hashing runs Python code, which may replace it
  const Object step = find(cache, tuple_of(key));
  return step ? share(step) : Ref();
}

inline Ref dispatch(Object reference, Items arguments, Object keywords) {
  const Ref context = call(current, {});
  if (arguments.size && !Items(interpreters(Context.require(context))).size) {
    const Items operands(arguments.items + 1, arguments.size - 1);
    const Ref step = cached_step(context, arguments[0], operands, keywords);
    if (step && Step.expands(Step.require(step)) == Py_False) return run(context, step, operands);
  }
  return own(PyObject_Vectorcall(reference, arguments.items, arguments.size, keywords));
}

}  // namespace ad::core
