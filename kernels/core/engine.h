// Twins of the functions in autodist/autograd/schedule.py and engine.py, for a backward into all
// leaves. What is unusual is left to the Python function, which is each twin's first argument.
#pragma once

#include <algorithm>
#include <vector>

#include "objects.h"

namespace ad::core {

inline bool contains(Object set, Object member) { return checked(PySet_Contains(set, member)); }

// Adds `member`, and says whether it is new.
inline bool insert(Object set, Object member) {
  const Py_ssize_t before = PySet_GET_SIZE(set);
  checked(PySet_Add(set, member));
  return PySet_GET_SIZE(set) > before;
}

// Returns nothing if the tape has a node that only Python can report on.
inline Ref scheduled(Items roots) {
  const Ref reached = own(PySet_New(nullptr)), needed = own(PySet_New(nullptr));
  std::vector<std::pair<Py_ssize_t, Object>> inner;
  std::vector<Object> stack(roots.begin(), roots.end());
  while (!stack.empty()) {
    const Object node = stack.back();
    stack.pop_back();
    if (node == Py_None || Leaf.is(node) || !insert(reached, Node.require(node))) continue;
    if (!Node.parents.in(node)) return {};
    if (OpNode.is(node) ? OpNode.saved(node) == Py_None : truth(attribute(node, names.freed))) return {};
    inner.emplace_back(as_index(Node.order(node)), node);
    for (Object parent : Items(Node.parents(node))) stack.push_back(parent);
  }
  std::sort(inner.begin(), inner.end());
  const Ref nodes = own(PyList_New(0));
  for (size_t i = 0; i < inner.size(); ++i) {
    const Object node = inner[i].second;
    if (i && inner[i - 1].first == inner[i].first) return {};  // tapes of two worlds
    bool runs = false;
    for (Object parent : Items(Node.parents(node))) {
      if (Leaf.is(parent) && insert(needed, parent)) checked(PyList_Append(nodes, parent));
      runs = runs || contains(needed, parent);
    }
    if (runs) insert(needed, node), checked(PyList_Append(nodes, node));
  }
  for (Object root : roots) {
    if (Leaf.is(root) && !contains(needed, root) && insert(reached, root)) checked(PyList_Append(nodes, root));
  }
  checked(PyList_Reverse(nodes));
  return own(PyTuple_Pack(2, Object(nodes), Object(needed)));
}

inline Ref schedule(Object reference, Items arguments, Object) {
  Ref result = arguments[1] == Py_None ? scheduled(Items(arguments[0])) : Ref();
  return result ? std::move(result) : call(reference, arguments);
}

// `OpNode.backward`. An entry that is not computed is None.
inline Ref backward(Object node, Object grad, const std::vector<char>& wanted) {
  const Object recipe = OpNode.recipe(node);
  const Ref saved = share(OpNode.saved(node));
  const Items saves(Recipe.saves(recipe)), constants(Recipe.constants(recipe));
  const Py_ssize_t operands = wanted.size();
  Refs values(1 + saves.size + constants.size);
  values.push(share(grad));
  for (Py_ssize_t i = 0; i < saves.size; ++i) {
    const Object each = Items(saved)[i];
    if (!TensorWrapper.is(each)) {
      values.push(share(each));
      continue;
    }
    Ref x = TensorWrapper.rebuild(each) != Py_None
                ? call_method(names.recover, {each})
                : Tensor.make(TensorWrapper.data(each), TensorWrapper.spec(each), TensorWrapper.fingerprint(each), TensorWrapper.node(each));
    if (as_index(saves[i]) == operands) Tensor.node.set(Tensor.require(x), node);
    values.push(std::move(x));
  }
  for (Object constant : constants) values.push(share(constant));

  const Ref all = tuple_of(values), grads = own(PyList_New(operands));
  for (Py_ssize_t i = 0; i < operands; ++i) PyList_SET_ITEM(Object(grads), i, Py_NewRef(Py_None));
  for (Object vjp : Items(Recipe.calls(recipe))) {
    const Items fields(vjp), targets(fields[1]);  // function, targets, pick, joint
    if (std::none_of(targets.begin(), targets.end(), [&](Object at) { return wanted.at(as_index(at)); })) continue;
    const Ref arguments = call(fields[2], {all}), result = call(fields[0], Items(arguments));
    const Ref results = own(fields[3] == Py_True ? PySequence_Tuple(result) : PyTuple_Pack(1, Object(result)));
    for (Py_ssize_t i = 0; i < std::min(targets.size, Items(results).size); ++i) {
      checked(PyList_SetItem(grads, as_index(targets[i]), Py_NewRef(Items(results)[i])));
    }
  }
  return share(grads);
}

// Whether a term differs from its tensor in layout at most, so that `_fitted` would leave it alone.
inline bool fits(Object found, Object spec) {
  const auto same = [&](Object name) { return checked(PyObject_RichCompareBool(attribute(found, name), attribute(spec, name), Py_EQ)); };
  return found == spec || (found != Py_None && same(names.shape) && same(names.dtype) && same(names.mesh));
}

inline void contribute(Object pending, Object node, Ref term) {
  if (!fits(spec_of(term), Node.spec(node))) term = call(fitted, {term, node});
  if (Object terms = find(pending, node)) return void(call(merge, {terms, term}));
  const Ref terms = own(PyList_New(1));
  PyList_SET_ITEM(Object(terms), 0, term.release());
  checked(PyDict_SetItem(pending, node, terms));
}

inline bool is_one_tensor(Object terms) {
  return terms && PyList_CheckExact(terms) && PyList_GET_SIZE(terms) == 1 && Tensor.covers(PyList_GET_ITEM(terms, 0));
}

// Whether the node's gradient is one term that can be used as it lies.
inline bool is_ready(Object node, Object terms, Object unsettled) {
  if (!OpNode.is(node) || !is_one_tensor(terms)) return false;
  if (Items(OpNode.specs(node)).size != 1 || truth(Node.hooks(node)) || OpNode.saved(node) == Py_None) return false;
  const Object spec = Node.spec(node);
  const bool lies_so = spec_of(PyList_GET_ITEM(terms, 0)) == spec;
  return (lies_so && !truth(attribute(attribute(spec, names.layout), names.partial))) || contains(unsettled, node);
}

inline struct : Class {
  Slot pending{"pending"}, needed{"needed"}, unsettled{"unsettled"}, targets{"targets"}, arrive{"arrive"},
      between{"between"}, retain{"retain"}, watchers{"watchers"};
} Walk;

inline Ref visit_all(Object reference, Items arguments, Object) {
  const Object walk = Walk.require(arguments[0]), pending = Walk.pending(walk);
  const Ref context = call(current, {});
  if (Walk.targets(walk) != Py_None || Items(Context.gradient_observers(context)).size) return call(reference, arguments);
  std::vector<char> wanted;
  for (Object node : Items(arguments[1])) {
    const Object terms = find(pending, node);
    if (Leaf.is(node) && is_one_tensor(terms)) {
      const Ref arrived = share(terms);
      checked(PyDict_DelItem(pending, node));
      call(Walk.arrive(walk), {node, arrived, Walk.watchers(walk)});
    } else if (is_ready(node, terms, Walk.unsettled(walk))) {
      const Ref grad = share(PyList_GET_ITEM(terms, 0)), parents = share(Node.parents(node));
      checked(PyDict_DelItem(pending, node));
      wanted.clear();
      for (Object parent : Items(parents)) wanted.push_back(contains(Walk.needed(walk), parent));
      {
        const Ref grads = backward(node, grad, wanted);
        for (size_t i = 0; i < wanted.size(); ++i) {
          if (wanted[i] && Items(grads)[i] != Py_None) contribute(pending, Items(parents)[i], share(Items(grads)[i]));
        }
      }
      if (!truth(Walk.retain(walk)) && !truth(OpNode.forwards(node))) OpNode.saved.set(node, Py_None);
      call(Walk.between(walk), {});
    } else {
      call(reference, {walk, tuple_of(Items(&node, 1))});
    }
  }
  return share(Py_None);
}

}  // namespace ad::core
