// The runtime's Python objects, as C++ sees them. Their classes are defined in Python, with
// __slots__, and `learn` finds each slot by its name.
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <structmember.h>

#include <cstring>
#include <initializer_list>
#include <memory>
#include <utility>

namespace ad::core {

using Object = PyObject*;

// Thrown when a Python exception is set.
struct Raised {};

inline Object checked(Object result) { return result ? result : throw Raised{}; }
inline bool checked(int status) { return status < 0 ? throw Raised{} : status; }

// An owned reference. A raw `Object` is always a borrowed one.
class Ref {
 public:
  Ref() = default;
  Ref(Ref&& other) noexcept : object_(other.release()) {}
  Ref& operator=(Ref other) noexcept { return std::swap(object_, other.object_), *this; }
  ~Ref() { Py_XDECREF(object_); }
  operator Object() const { return object_; }
  Object release() { return std::exchange(object_, nullptr); }
  friend Ref own(Object object);

 private:
  Object object_ = nullptr;
};

inline Ref own(Object object) {
  Ref ref;
  ref.object_ = checked(object);
  return ref;
}
inline Ref share(Object object) { return own(Py_NewRef(object)); }

// The items of a list or a tuple, which the caller keeps alive and unchanged.
struct Items {
  Object* items;
  Py_ssize_t size;
  Items(Object const* first, Py_ssize_t count) : items(const_cast<Object*>(first)), size(count) {}
  explicit Items(Object sequence) {
    if (!PyList_Check(sequence) && !PyTuple_Check(sequence)) {
      PyErr_Format(PyExc_TypeError, "expected a list or a tuple, not %s", Py_TYPE(sequence)->tp_name);
      throw Raised{};
    }
    items = PySequence_Fast_ITEMS(sequence), size = PySequence_Fast_GET_SIZE(sequence);
  }
  Object* begin() const { return items; }
  Object* end() const { return items + size; }
  Object operator[](Py_ssize_t index) const { return at(index); }
  Object& at(Py_ssize_t index) const {
    if (0 <= index && index < size) return items[index];
    PyErr_SetString(PyExc_IndexError, "index out of range");
    throw Raised{};
  }
};

// A row of owned references that can be passed as a call's arguments.
class Refs {
 public:
  explicit Refs(Py_ssize_t capacity) : large_(capacity > kSmall ? new Object[capacity] : nullptr) {}
  ~Refs() {
    while (size_) Py_DECREF(data()[--size_]);
  }
  void push(Ref ref) { data()[size_++] = ref.release(); }
  operator Items() { return Items(data(), size_); }
  Object* data() { return large_ ? large_.get() : small_; }
  Object operator[](Py_ssize_t index) { return data()[index]; }

 private:
  static constexpr Py_ssize_t kSmall = 24;
  Object small_[kSmall];
  std::unique_ptr<Object[]> large_;
  Py_ssize_t size_ = 0;
};

inline Py_ssize_t as_index(Object number) { return PyLong_AsSsize_t(number); }
inline Object as_bool(bool value) { return value ? Py_True : Py_False; }
inline bool truth(Object value) { return value == Py_True || (value != Py_False && value != Py_None && checked(PyObject_IsTrue(value))); }
inline Ref attribute(Object object, Object name) { return own(PyObject_GetAttr(object, name)); }

inline Ref call(Object function, Items arguments) { return own(PyObject_Vectorcall(function, arguments.items, arguments.size, nullptr)); }
inline Ref call(Object function, std::initializer_list<Object> arguments) { return call(function, Items(arguments.begin(), arguments.size())); }
inline Ref call_method(Object name, std::initializer_list<Object> arguments) {
  return own(PyObject_VectorcallMethod(name, arguments.begin(), arguments.size(), nullptr));
}

inline Ref tuple_of(Items items) {
  Ref tuple = own(PyTuple_New(items.size));
  for (Py_ssize_t i = 0; i < items.size; ++i) PyTuple_SET_ITEM(Object(tuple), i, Py_NewRef(items.items[i]));
  return tuple;
}

// The value for `key`, or null.
inline Object find(Object dict, Object key) {
  Object value = PyDict_GetItemWithError(dict, key);
  return value || !PyErr_Occurred() ? value : throw Raised{};
}

struct Slot {
  const char* name;
  Py_ssize_t offset = 0;
  Object& in(Object object) const { return *reinterpret_cast<Object*>(reinterpret_cast<char*>(object) + offset); }
  Object operator()(Object object) const {
    if (Object value = in(object)) return value;
    PyErr_Format(PyExc_AttributeError, "%s has no %s", Py_TYPE(object)->tp_name, name);
    throw Raised{};
  }
  void set(Object object, Object value) const { Py_XDECREF(std::exchange(in(object), Py_NewRef(value))); }
};

struct Class {
  PyTypeObject* type = nullptr;
  bool is(Object object) const { return Py_IS_TYPE(object, type); }
  bool covers(Object object) const { return PyObject_TypeCheck(object, type); }
  Ref blank() const { return own(type->tp_alloc(type, 0)); }
  Object require(Object object) const {
    if (covers(object)) return object;
    PyErr_Format(PyExc_TypeError, "expected a %s, not %s", type->tp_name, Py_TYPE(object)->tp_name);
    throw Raised{};
  }

  // Slots are found on the class or on its bases.
  void learn(Object cls, std::initializer_list<Slot*> slots) {
    type = reinterpret_cast<PyTypeObject*>(Py_NewRef(cls));
    for (Slot* slot : slots) {
      slot->offset = 0;
      for (PyTypeObject* base = type; base; base = base->tp_base) {
        for (PyMemberDef* member = base->tp_members; member && member->name; ++member) {
          if (member->type == T_OBJECT_EX && !std::strcmp(member->name, slot->name)) slot->offset = member->offset;
        }
      }
      if (slot->offset == 0) {
        PyErr_Format(PyExc_ImportError, "%s has no slot %s; reinstall autodist", type->tp_name, slot->name);
        throw Raised{};
      }
    }
  }
};

inline struct : Class {
  Slot data{"_data"}, spec{"_spec"}, fingerprint{"_fingerprint"}, node{"_node"}, leaf{"_leaf"}, view{"_view"};
  Object reads_data = nullptr;  // `_data`, which a subclass may override

  // `spare` is a tensor that nothing else can see, to be used in place of a new one.
  Ref make(Object new_data, Object new_spec, Object new_fingerprint, Object new_node = Py_None, Ref spare = {}) const {
    Ref x = spare ? std::move(spare) : blank();
    data.set(x, new_data), spec.set(x, new_spec), fingerprint.set(x, new_fingerprint), node.set(x, new_node);
    leaf.set(x, Py_None), view.set(x, Py_None);
    return x;
  }
} Tensor;

inline struct : Class {
  Slot data{"_data"}, spec{"_spec"}, fingerprint{"_fingerprint"}, node{"_node"}, rebuild{"_rebuild"};
} TensorWrapper;

inline struct : Class {
  Slot order{"order"}, spec{"spec"}, parents{"parents"}, hooks{"hooks"};
} Node;

inline struct : Class {
  Slot recipe{"recipe"}, saved{"saved"}, specs{"specs"}, linear{"linear"}, forwards{"forwards"};
} OpNode;

inline Class Leaf;

inline struct : Class {
  Slot saves{"saves"}, constants{"constants"}, calls{"calls"}, operands{"operands"}, linear{"linear"}, forwards{"forwards"};
} Recipe;

inline struct : Class {
  Slot kernel{"kernel"}, digest{"digest"}, specs{"specs"}, single{"single"}, recipe{"recipe"}, needed{"needed"},
      taped_specs{"taped_specs"}, plain{"plain"}, expands{"expands"};
} Step;

inline struct : Class {
  Slot modes{"modes"}, cache{"cache"}, quiet{"quiet"}, tape_order{"tape_order"}, op_observers{"op_observers"},
      gradient_observers{"gradient_observers"};
} Context;

// A field of `Modes`, which is a named tuple.
struct Mode {
  const char* name;
  Py_ssize_t index = 0;
  Object operator()(Object context) const { return Items(Context.modes(context))[index]; }
};
inline Mode grad_enabled{"grad_enabled"}, interpreters{"interpreters"}, rebuilds{"rebuilds"}, on_save{"on_save"};

// The Python functions that the twins call, which `learn` is given too.
inline Object current, scalar_token, scalar_mark, run_step, saved, fitted, merge;

// Interned attribute names.
inline struct {
  Object data, node, spec, dtype, mesh, shape, layout, partial, freed, recover, copy;
} names;

// A subclass of Tensor, or a proxy for one, may run Python code to give these.
inline Ref part_of(Object x) { return Tensor.is(x) ? share(Tensor.data(x)) : attribute(x, names.data); }
inline Ref node_of(Object x) { return Tensor.is(x) ? share(Tensor.node(x)) : attribute(x, names.node); }
inline Ref spec_of(Object x) { return Tensor.is(x) ? share(Tensor.spec(x)) : attribute(x, names.spec); }

}  // namespace ad::core
