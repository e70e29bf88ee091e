// The one loop over the elementwise formulas. A formula only ever sees whole vectors of floats or
// doubles, so no element's result depends on where it lies. An operand that is strided or of another
// dtype reaches it through a buffer that stays in the first-level cache.
#include <cstdint>
#include <string_view>

#include "tiles.h"

AD_BEGIN_INLINED
#include "../pointwise.h"
AD_END_INLINED

namespace ad::tiles {
namespace {

// tiles[0] = formula(tiles[1], ...), for a width of at least kLanes. An operand's rows are contiguous,
// or if it has no column stride, each is one vector that stands for them all.
using Kernel = void (*)(const Tile* tiles, long rows, long width);

AD_BEGIN_INLINED

// Where `Quick` gives NaN, `Careful` has the last word, if there is one. A formula that `Selects`
// may load an operand under a mask, which some processors do not prefetch by themselves.
template <auto Quick, auto Careful, bool Selects, class T, size_t... K>
struct Loop {
  static constexpr bool kRetries = !std::is_null_pointer_v<decltype(Careful)>;

  // Clang unrolls a short formula before it vectorises, and must then know that nothing overlaps.
  template <class... Pointers>
  static void vector(T* __restrict out, elementary::Bits<T>* __restrict doubts, Pointers... in) {
    if constexpr (Selects) (__builtin_prefetch(in + 1024 / sizeof(T)), ...);
#pragma omp simd simdlen(kLanes)
    for (long lane = 0; lane < kLanes; ++lane) {
      const T value = out[lane] = Quick(in[lane]...);
      if constexpr (kRetries) doubts[lane] |= -elementary::Bits<T>(value != value);
    }
  }

  static void run(const Tile* tiles, long rows, long width) {
    const long moves[] = {-long(tiles[K + 1].column != 0)...}, last = width - kLanes;
    for (long row = 0; row < rows; ++row) {
      T* const out = reinterpret_cast<T*>(tiles[0].data + row * tiles[0].row);
      const T* const in[] = {reinterpret_cast<const T*>(tiles[K + 1].data + row * tiles[K + 1].row)...};
      elementary::Bits<T> doubts[kLanes] = {};
      // Vectors overlap at both ends, so that those between are stored in whole cache lines.
      long next = width < 256 ? kLanes : kLanes - long(uintptr_t(out) % 64 / sizeof(T));
#pragma GCC unroll 1
      for (long at = 0, done = -1; done != last; done = at, at = std::min(next, last), next += kLanes) {
        vector(out + at, doubts, (in[K] + (at & moves[K]))...);
      }
      if constexpr (kRetries) {
        elementary::Bits<T> any = 0;
#pragma omp simd reduction(| : any)
        for (long lane = 0; lane < kLanes; ++lane) any |= doubts[lane];
#pragma GCC unroll 1
        for (long i = 0; any && i < width; ++i) {
          if (out[i] != out[i]) out[i] = Careful(in[K][i & moves[K]]...);
        }
      }
    }
  }
};

AD_END_INLINED

template <class T, class... Operands>
constexpr size_t operands_of(T (*)(Operands...)) { return sizeof...(Operands); }

template <auto Quick, auto Careful, bool Selects, class T, size_t... K>
Kernel built(InstructionSet set, std::index_sequence<K...>) {
  return Builds<Loop<Quick, Careful, Selects, T, K...>, const Tile*, long, long>::pick(set);
}

struct Formula {
  std::string_view name;
  int operands;
  Kernel (*kernel)(bool doubles, InstructionSet set);
};

template <auto Single, auto Double, auto Careful = nullptr, bool Selects = false>
constexpr Formula formula(std::string_view name) {
  return {name, operands_of(Single), [](bool doubles, InstructionSet set) {
            constexpr auto operands = std::make_index_sequence<operands_of(Single)>();
            return doubles ? built<Double, nullptr, Selects, double>(set, operands) : built<Single, Careful, Selects, float>(set, operands);
          }};
}

#define PLAIN(name) formula<&pointwise::name<float>, &pointwise::name<double>>(#name)
#define WITH_GRAD(name) PLAIN(name), PLAIN(name##_grad)
#define SELECTING(name) formula<&pointwise::name<float>, &pointwise::name<double>, nullptr, true>(#name)
#define QUICK(name) formula<&pointwise::name<true, float>, &pointwise::name<false, double>, &pointwise::name<false, float>>(#name)
#define FIXED(name, halves) formula<&pointwise::fixed_##name<halves, float>, &pointwise::fixed_##name<halves, double>>(#name " " #halves "/2")
#define POWER(halves) FIXED(pow, halves), FIXED(pow_grad, halves)

constexpr Formula kFormulas[] = {
    PLAIN(positive), PLAIN(negative), PLAIN(add), PLAIN(subtract), PLAIN(multiply), PLAIN(divide), PLAIN(divisor_grad),
    WITH_GRAD(square), WITH_GRAD(reciprocal), WITH_GRAD(sqrt), WITH_GRAD(rsqrt), QUICK(pow), QUICK(pow_grad),
    POWER(-4), POWER(-2), POWER(-1), POWER(1), POWER(2), POWER(4), POWER(6), POWER(8),
    PLAIN(equal), PLAIN(not_equal), PLAIN(less), PLAIN(less_equal), PLAIN(greater), PLAIN(greater_equal), PLAIN(attains),
    SELECTING(where), PLAIN(sign), WITH_GRAD(abs), PLAIN(maximum), PLAIN(minimum), SELECTING(maximum_grad),
    PLAIN(clip), SELECTING(clip_grad), PLAIN(relu), SELECTING(relu_grad), PLAIN(hardtanh), SELECTING(hardtanh_grad),
    SELECTING(threshold), SELECTING(outside), PLAIN(softshrink),
    PLAIN(exp), PLAIN(expm1), PLAIN(log), PLAIN(log1p), WITH_GRAD(logaddexp), PLAIN(shifted_exp_grad),
    QUICK(sin), QUICK(sin_grad), QUICK(cos), QUICK(cos_grad), WITH_GRAD(tanh), PLAIN(tanh_grad_grad), WITH_GRAD(error_function),
    WITH_GRAD(sigmoid), WITH_GRAD(leaky_relu), WITH_GRAD(elu), WITH_GRAD(silu), WITH_GRAD(softplus), WITH_GRAD(mish),
    PLAIN(hardsigmoid), SELECTING(hardsigmoid_grad), WITH_GRAD(hardswish), WITH_GRAD(gelu), WITH_GRAD(tanh_gelu),
    WITH_GRAD(squared_error), WITH_GRAD(huber), WITH_GRAD(logit_loss), WITH_GRAD(probability_loss),
};

// One call of a formula. Array 0 is the result.
struct Plan {
  Kernel kernel;  // null for a cast that one mover makes
  Kind computes, kinds[kMostArrays];
  Mover movers[kMostArrays];
  int count, ndim;
  long shape[kMostDims];
};

// Runs a plan's kernel on one thread's tiles.
class Stage {
 public:
  explicit Stage(const Plan& plan) : plan_(plan), size_(kItemSizes[plan.computes]) {}

  bool is_direct(int k, long column) const { return plan_.kinds[k] == plan_.computes && column == size_; }

  void run(const Tile* given, long rows, long width) {
    // Rows that are shorter than a vector are laid end to end.
    const bool flat = width < kLanes;
    Tile tiles[kMostArrays];
    for (int k = 0; k < plan_.count; ++k) {
      const bool whole = !flat || (given[k].row == width * size_ && rows * width >= kLanes);
      if (whole && is_direct(k, given[k].column)) tiles[k] = given[k];
      else tiles[k] = k ? staged(k, given[k], rows, width, flat) : Tile{buffers_[0], width * size_, size_};
    }
    plan_.kernel(tiles, flat ? 1 : rows, flat ? std::max(rows * width, kLanes) : width);
    if (tiles[0].data == buffers_[0]) plan_.movers[0](given[0], tiles[0], rows, width);
  }

 private:
  // An operand in its buffer. What repeats along a dim is moved once, and kept for the next tile.
  Tile staged(int k, const Tile& from, long rows, long width, bool flat) {
    const bool same_rows = from.row == 0 && (!flat || from.column == 0), same_columns = from.column == 0 && (!flat || same_rows);
    if (same_rows) rows = 1;
    if (same_columns) width = kLanes;
    if (Held& held = held_[k]; held.data != from.data || held.rows != rows || held.width != width) {
      if (rows * width < kLanes) std::memset(buffers_[k], 0x3F, kLanes * sizeof(double));  // ordinary numbers
      plan_.movers[k]({buffers_[k], width * size_, size_}, from, rows, width);
      held = {from.data, rows, width};
    }
    return {buffers_[k], same_rows ? 0 : width * size_, same_columns ? 0 : size_};
  }

  const Plan& plan_;
  const long size_;
  struct Held {
    const char* data;
    long rows, width;
  } held_[kMostArrays] = {};
  alignas(64) char buffers_[kMostArrays][kStaged * sizeof(double) + 320];  // not a whole number of pages apart
};

void run_all(const Plan& plan, const Array* arrays) {
  Tiling tiling(arrays, plan.count);
  if (!tiling.elements) return;
  bool direct = tiling.along.length >= kLanes && !tiling.crossed;
  for (int k = 0; k < plan.count; ++k) {
    const long column = tiling.along.strides[k];
    direct = direct && (column == 0 || (plan.kinds[k] == plan.computes && column == kItemSizes[plan.computes]));
  }
  // Staged operands take turns on the way from memory, and short turns keep all of them coming.
  tiling.cut(direct ? kDirect : tiling.crossed ? kStaged : kStaged / 2, tiling.along.length < kLanes ? kStaged : kStaged / kLanes);
  share(tiling.nest.size(), tiling.elements, [&](long begin, long end) {
    Stage stage(plan);
    tiling.nest.walk(begin, end, [&](const Place& place) {
      Tile tiles[kMostArrays];
      for (int k = 0; k < plan.count; ++k) tiles[k] = tiling.tile(arrays, k, place);
      stage.run(tiles, tiling.height_at(place), tiling.width_at(place));
    });
  });
}

// A new array that lies as the operands do.
PyObject* allocate(PyObject* self, const Plan& plan, const Array* operands) {
  int order[kMostDims];
  if (!memory_order(operands, plan.count - 1, plan.ndim, order)) return PyObject_CallNoArgs(PyTuple_GET_ITEM(self, 1));
  PyObject* strides = PyTuple_New(plan.ndim);
  for (long at = 0, stride = kItemSizes[plan.kinds[0]]; strides && at < plan.ndim; ++at) {
    const int dim = plan.ndim - 1 - order[at];
    if (PyObject* number = PyLong_FromLong(stride)) PyTuple_SET_ITEM(strides, dim, number);
    else Py_CLEAR(strides);
    stride *= plan.shape[dim];
  }
  PyObject* out = strides ? PyObject_CallOneArg(PyTuple_GET_ITEM(self, 2), strides) : nullptr;
  Py_XDECREF(strides);
  return out;
}

PyObject* loop(PyObject* self, PyObject* const* given, Py_ssize_t count) {
  const Plan& plan = plan_of<Plan>(self);
  if (count + 1 != plan.count) return PyErr_Format(PyExc_TypeError, "this loop takes %d operands", plan.count - 1);
  Array arrays[kMostArrays];
  union {
    float single;
    double wide;
  } numbers[kMostArrays];
  for (int k = 1; k < plan.count; ++k) {
    if (plan.kinds[k] != kNumber) {
      if (!arrays[k].hold(given[k - 1], plan.kinds[k])) return nullptr;
      continue;
    }
    const double number = PyFloat_AsDouble(given[k - 1]);
    if (number == -1 && PyErr_Occurred()) return nullptr;
    if (plan.computes == kFloat32) numbers[k].single = float(number);
    else numbers[k].wide = number;
    arrays[k].buf = &numbers[k];
  }
  PyObject* out = allocate(self, plan, arrays + 1);
  bool fits = out && arrays[0].hold(out, plan.kinds[0], PyBUF_WRITABLE);
  for (int k = 1; k < plan.count; ++k) fits = fits && arrays[k].stretches_to(arrays[0]);
  if (!fits) Py_CLEAR(out);
  else if (plan.kernel) run_all(plan, arrays);
  else move_all(arrays, plan.movers[0]);
  return out;
}

// make_loop(name, doubles, kinds, shape, set, make, make_strided): the formula as a function of its
// operands, or None. `kinds` has a byte for the result and one for each operand. The result comes from
// make(), or from make_strided(strides).
PyObject* make_loop(PyObject* module, PyObject* arguments) {
  static PyMethodDef function = AD_FUNCTION(loop, METH_FASTCALL);
  const char* name;
  int doubles, set;
  PyObject *kinds, *shape, *make, *make_strided;
  if (!PyArg_ParseTuple(arguments, "spSO!iOO", &name, &doubles, &kinds, &PyTuple_Type, &shape, &set, &make, &make_strided)) return nullptr;
  const Formula* found = std::find_if(std::begin(kFormulas), std::end(kFormulas), [&](const Formula& each) { return each.name == name; });
  if (found == std::end(kFormulas) || found->operands + 1 != PyBytes_GET_SIZE(kinds) || PyTuple_GET_SIZE(shape) > kMostDims) Py_RETURN_NONE;

  Plan plan = {found->kernel(doubles, InstructionSet(set)), doubles ? kFloat64 : kFloat32};
  plan.count = found->operands + 1, plan.ndim = PyTuple_GET_SIZE(shape);
  for (int dim = 0; dim < plan.ndim; ++dim) plan.shape[dim] = PyLong_AsLong(PyTuple_GET_ITEM(shape, dim));
  if (PyErr_Occurred()) return nullptr;
  for (int k = 0; k < plan.count; ++k) {
    const Kind kind = plan.kinds[k] = Kind(PyBytes_AS_STRING(kinds)[k]);
    if (k) plan.movers[k] = mover(plan.computes, kind == kNumber ? plan.computes : kind, InstructionSet(set));
    else plan.movers[k] = mover(kind, plan.computes, InstructionSet(set));
    if (!plan.movers[k]) Py_RETURN_NONE;
  }
  if (found->name == "positive" && plan.kinds[0] == plan.computes) plan.movers[0] = plan.movers[1], plan.kernel = nullptr;
  else if (found->name == "positive" && plan.kinds[1] == plan.computes) plan.kernel = nullptr;
  return bound(function, plan, module, make, make_strided);
}

PyObject* formula_names(PyObject*, PyObject*) {
  PyObject* names = PyList_New(0);
  for (const Formula& each : kFormulas) {
    PyObject* name = names ? PyUnicode_FromStringAndSize(each.name.data(), each.name.size()) : nullptr;
    if (!name || PyList_Append(names, name)) Py_CLEAR(names);
    Py_XDECREF(name);
  }
  return names;
}

AD_FAMILY(AD_FUNCTION(make_loop, METH_VARARGS), AD_FUNCTION(formula_names, METH_NOARGS))

}  // namespace
}  // namespace ad::tiles
