// The extension module autodist.core._twins: compiled twins of the runtime's hottest Python
// functions. autodist/core/twins.py is the only caller.
#include <new>
#include <stdexcept>
#include <string_view>

#include "dispatch.h"
#include "engine.h"
#include "replay.h"

namespace {

using namespace ad::core;

template <Ref (*Function)(Object, Items, Object)>
Object guarded(Object self, Object const* arguments, Py_ssize_t count, Object keywords) {
  try {
    return Function(self, Items(arguments, count), keywords).release();
  } catch (const Raised&) {
    return nullptr;
  } catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
  } catch (const std::exception& error) {
    return PyErr_Format(PyExc_SystemError, "%s", error.what());
  }
}

#define FUNCTION(name) {#name, (PyCFunction)(void (*)())guarded<name>, METH_FASTCALL | METH_KEYWORDS, nullptr}

PyMethodDef twins[] = {FUNCTION(dispatch), FUNCTION(run_ops), FUNCTION(schedule), FUNCTION(visit_all)};

std::string_view name_of(Object object, Ref& holder) {
  holder = own(PyObject_GetAttrString(object, "__name__"));
  const char* text = PyUnicode_AsUTF8(holder);
  std::string_view name = text ? text : throw Raised{};
  return name.substr(name.find('_') == 0);
}

Ref stale(Object name) { return own(PyErr_Format(PyExc_ImportError, "the compiled core lacks %S; reinstall autodist", name)); }

// twin(function): the compiled function of the same name, which falls back on `function`.
Ref twin(Object, Items arguments, Object) {
  Ref holder;
  const std::string_view name = name_of(arguments[0], holder);
  for (PyMethodDef& each : twins) {
    if (name == each.ml_name) return own(PyInstanceMethod_New(own(PyCFunction_New(&each, arguments[0]))));
  }
  return stale(holder);
}

// learn(object): takes note of a class or a function that the twins use, by its name.
Ref learn(Object, Items arguments, Object) {
  Ref holder;
  const Object x = arguments[0];
  const std::string_view name = name_of(x, holder);
  if (name == "Tensor") {
    auto& c = Tensor;
    c.learn(x, {&c.data, &c.spec, &c.fingerprint, &c.node, &c.leaf, &c.view});
    c.reads_data = attribute(x, names.data).release();
  } else if (auto& c = TensorWrapper; name == "TensorWrapper") {
    c.learn(x, {&c.data, &c.spec, &c.fingerprint, &c.node, &c.rebuild});
  } else if (auto& c = Node; name == "Node") {
    c.learn(x, {&c.order, &c.spec, &c.parents, &c.hooks});
  } else if (auto& c = OpNode; name == "OpNode") {
    c.learn(x, {&c.recipe, &c.saved, &c.specs, &c.linear, &c.forwards});
  } else if (name == "Leaf") {
    Leaf.learn(x, {});
  } else if (auto& c = Recipe; name == "Recipe") {
    c.learn(x, {&c.saves, &c.constants, &c.calls, &c.operands, &c.linear, &c.forwards});
  } else if (auto& c = Step; name == "Step") {
    c.learn(x, {&c.kernel, &c.digest, &c.specs, &c.single, &c.recipe, &c.needed, &c.taped_specs, &c.plain, &c.expands});
  } else if (auto& c = Context; name == "Context") {
    c.learn(x, {&c.modes, &c.cache, &c.quiet, &c.tape_order, &c.op_observers, &c.gradient_observers});
  } else if (name == "Modes") {
    const Ref fields = own(PyObject_GetAttrString(x, "_fields"));
    for (Mode* mode : {&grad_enabled, &interpreters, &rebuilds, &on_save}) {
      mode->index = as_index(own(PyObject_CallMethod(fields, "index", "s", mode->name)));
    }
  } else if (auto& c = Walk; name == "Walk") {
    c.learn(x, {&c.pending, &c.needed, &c.unsettled, &c.targets, &c.arrive, &c.between, &c.retain, &c.watchers});
  } else {
    const std::pair<const char*, Object*> functions[] = {{"get", &current},       {"scalar_token", &scalar_token}, {"scalar_mark", &scalar_mark},
                                                         {"run_step", &run_step}, {"fitted", &fitted},             {"merge", &merge},
                                                         {"saved", &saved}};
    for (auto [known, place] : functions) {
      if (name == known) return share(*place = Py_NewRef(x));
    }
    return stale(holder);
  }
  return share(x);
}

PyMethodDef methods[] = {FUNCTION(twin), FUNCTION(learn), {}};
PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_twins", "Compiled twins of hot Python functions.", -1, methods};

}  // namespace

PyMODINIT_FUNC PyInit__twins() {
  const auto text = PyUnicode_InternFromString;
  names = {text("_data"), text("_node"), text("_spec"), text("dtype"), text("mesh"), text("shape"), text("layout"), text("partial"), text("freed"), text("recover"), text("copy")};
  return PyErr_Occurred() ? nullptr : PyModule_Create(&definition);
}
