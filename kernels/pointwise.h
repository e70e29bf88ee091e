// One formula for each elementwise op, under the op's name and with its operands. `g` is the gradient
// of the output. Like formulas.h, this file includes no standard header.
#pragma once

#include "elementary.h"

namespace ad::pointwise {

namespace math = elementary;

#define AD_FORMULA template <class T> AD_INLINE T
// These may give NaN for a rare operand unless `Quick` is false.
#define AD_QUICK_FORMULA template <bool Quick, class T> AD_INLINE T

AD_FORMULA positive(T x) { return x; }
AD_FORMULA negative(T x) { return -x; }
AD_FORMULA add(T x, T y) { return x + y; }
AD_FORMULA subtract(T x, T y) { return x - y; }
AD_FORMULA multiply(T x, T y) { return x * y; }
AD_FORMULA divide(T x, T y) { return x / y; }
AD_FORMULA divisor_grad(T g, T y, T out) { return -g * out / y; }
AD_FORMULA square(T x) { return x * x; }
AD_FORMULA square_grad(T g, T x) { return g * (2 * x); }
AD_FORMULA reciprocal(T x) { return 1 / x; }
AD_FORMULA reciprocal_grad(T g, T out) { return -g * out * out; }
AD_FORMULA sqrt(T x) { return math::sqrt(x); }
AD_FORMULA sqrt_grad(T g, T out) { return g / (2 * out); }
AD_FORMULA rsqrt(T x) { return 1 / math::sqrt(x); }
AD_FORMULA rsqrt_grad(T g, T out) { return g * (out * out * out * T(-0.5)); }

// x to the power of Halves / 2. As in NumPy, only the square root itself sees the sign of -0 or -inf.
template <int Halves, class T>
AD_INLINE T raised(T x) {
  if constexpr (Halves == 0) return 1;
  else if constexpr (Halves == 1) return math::sqrt(x);
  else if constexpr (Halves < 0) return 1 / raised<-Halves>(Halves % 2 && x + x == x ? math::abs(x) : x);
  else if constexpr (Halves == 8) return square(square(x));
  else return x * raised<Halves - 2>(x);
}
template <int Halves, class T> AD_INLINE T fixed_pow(T x, T) { return raised<Halves>(x); }
template <int Halves, class T> AD_INLINE T fixed_pow_grad(T g, T x, T) { return g * (T(Halves) / 2 * raised<Halves - 2>(x)); }
AD_QUICK_FORMULA pow(T x, T y) { return math::pow<Quick>(x, y); }
AD_QUICK_FORMULA pow_grad(T g, T x, T y) { return g * (y * math::pow<Quick>(x, y - 1)); }

AD_FORMULA equal(T x, T y) { return x == y ? 1 : 0; }
AD_FORMULA not_equal(T x, T y) { return x != y ? 1 : 0; }
AD_FORMULA less(T x, T y) { return x < y ? 1 : 0; }
AD_FORMULA less_equal(T x, T y) { return x <= y ? 1 : 0; }
AD_FORMULA greater(T x, T y) { return x > y ? 1 : 0; }
AD_FORMULA greater_equal(T x, T y) { return x >= y ? 1 : 0; }
AD_FORMULA attains(T x, T extremum) { return ((x == extremum) | (x != x)) ? 1 : 0; }
AD_FORMULA where(T condition, T x, T y) { return math::choose(condition != 0, x, y); }

AD_FORMULA sign(T x) { return x > 0 ? 1 : x < 0 ? -1 : math::abs(x); }
AD_FORMULA abs(T x) { return math::abs(x); }
AD_FORMULA abs_grad(T g, T x) { return g * sign(x); }
AD_FORMULA maximum(T x, T y) { return math::choose((x > y) | (x != x), x, y); }
AD_FORMULA minimum(T x, T y) { return math::choose((x < y) | (x != x), x, y); }
AD_FORMULA maximum_grad(T g, T x, T y) { return math::choose(x < y, T(0), x == y ? g / 2 : g); }
AD_FORMULA clip(T x, T low, T high) {
  const T raised = x < low ? low : x;
  return math::choose((low != low) | (high != high), low + high, raised > high ? high : raised);
}
AD_FORMULA clip_grad(T g, T x, T low, T high) { return math::choose((x >= low) & (x <= high), g, T(0)); }

AD_FORMULA exp(T x) { return math::exp(x); }
AD_FORMULA expm1(T x) { return math::expm1(x); }
AD_FORMULA log(T x) { return math::log(x); }
AD_FORMULA log1p(T x) { return math::log1p(x); }
AD_QUICK_FORMULA sin(T x) { return math::sin<Quick>(x); }
AD_QUICK_FORMULA sin_grad(T g, T x) { return g * math::cos<Quick>(x); }
AD_QUICK_FORMULA cos(T x) { return math::cos<Quick>(x); }
AD_QUICK_FORMULA cos_grad(T g, T x) { return -g * math::sin<Quick>(x); }
AD_FORMULA tanh(T x) { return math::tanh(x); }
AD_FORMULA tanh_grad(T g, T out) { return g * (1 - out * out); }
AD_FORMULA tanh_grad_grad(T g, T upstream, T out) { return g * upstream * (-2 * out); }
AD_FORMULA error_function(T x) { return math::erf(x); }
AD_FORMULA error_function_grad(T g, T x) { return g * (math::exp(-(x * x)) * T(1.1283791670955126)); }
AD_FORMULA shifted_exp_grad(T g, T x, T shift) { return g * math::exp(x - shift); }

// The logistic function at x and at -x, each with its full precision.
template <class T>
struct Logistic {
  T up, down;
  AD_INLINE explicit Logistic(T x) {
    const T tail = math::exp(-math::abs(x)), large = 1 / (1 + tail), small = tail * large;
    up = x < 0 ? small : large, down = x < 0 ? large : small;
  }
};

AD_FORMULA sigmoid(T x) { return 1 / (1 + math::exp(-x)); }
AD_FORMULA sigmoid_grad(T g, T out) { return g * out * (1 - out); }
AD_FORMULA logaddexp(T x, T y) { return maximum(x, y) + math::softening(x == y ? 0 : x - y); }
AD_FORMULA logaddexp_grad(T g, T x, T y) { return g * Logistic<T>(x - y).up; }

AD_FORMULA relu(T x) { return x <= 0 ? 0 : x; }
AD_FORMULA relu_grad(T g, T out) { return math::choose(out <= 0, T(0), g); }
AD_FORMULA leaky_relu(T x, T slope) { return x > 0 ? x : x * slope; }
AD_FORMULA leaky_relu_grad(T g, T x, T slope) { return x > 0 ? g : g * slope; }
AD_FORMULA elu(T x, T alpha, T rate, T scale) { return (x > 0 ? x : math::expm1(x * rate) * alpha) * scale; }
AD_FORMULA elu_grad(T g, T x, T alpha, T rate, T scale) { return g * scale * (x > 0 ? 1 : math::exp(x * rate) * (alpha * rate)); }
AD_FORMULA silu(T x) { return x / (1 + math::exp(-x)); }
AD_FORMULA silu_grad(T g, T x) {
  const Logistic<T> gate(x);
  return g * gate.up * (1 + x * gate.down);
}
AD_FORMULA softplus(T x, T beta, T threshold) {
  const T scaled = x * beta;
  return scaled > threshold ? x : (relu(scaled) + math::softening(scaled)) / beta;
}
AD_FORMULA softplus_grad(T g, T x, T beta, T threshold) { return x * beta > threshold ? g : g * Logistic<T>(x * beta).up; }

// With e = exp(x) and n = e (e + 2), tanh(softplus(x)) is n / (n + 2). Beyond 21 that is 1.
AD_FORMULA mish(T x) {
  const T e = math::exp(x), n = e * (e + 2);
  return x > 21 ? x : x * (n / (n + 2));
}
AD_FORMULA mish_grad(T g, T x) {
  const T e = math::exp(x), n = e * (e + 2), share = 1 / (n + 2);
  return g * ((x > 21 ? 1 : n * share) + x * (x > 21 ? 0 : 4 * e * share * ((e + 1) * share)));
}

AD_FORMULA hardtanh(T x, T low, T high) { return x <= low ? low : x >= high ? high : x; }
AD_FORMULA hardtanh_grad(T g, T x, T low, T high) { return math::choose((x <= low) | (x >= high), T(0), g); }
AD_FORMULA threshold(T values, T x, T limit, T other) { return math::choose(x <= limit, other, values); }
AD_FORMULA outside(T values, T x, T width) { return math::choose(math::abs(x) <= width, T(0), values); }
AD_FORMULA softshrink(T x, T width) { return outside(x - math::copysign(width, x), x, width); }
AD_FORMULA hardsigmoid(T x) { return hardtanh(x + 3, T(0), T(6)) / 6; }
AD_FORMULA hardsigmoid_grad(T g, T x) { return hardtanh_grad(g / 6, x, T(-3), T(3)); }
AD_FORMULA hardswish(T x) { return x * hardsigmoid(x); }
AD_FORMULA hardswish_grad(T g, T x) { return g * (x <= -3 ? 0 : x >= 3 ? 1 : x / 3 + T(0.5)); }

AD_FORMULA gelu(T x) { return ad::gelu<false>(x); }
AD_FORMULA gelu_grad(T g, T x) { return g * gelu_slope<false>(x); }
AD_FORMULA tanh_gelu(T x) { return ad::gelu<true>(x); }
AD_FORMULA tanh_gelu_grad(T g, T x) { return g * gelu_slope<true>(x); }

AD_FORMULA squared_error(T x, T y) { return square(x - y); }
AD_FORMULA squared_error_grad(T g, T x, T y) { return g * (2 * (x - y)); }
AD_FORMULA huber(T x, T y, T delta) {
  const T size = math::abs(x - y);
  return size < delta ? T(0.5) * (size * size) : delta * (size - delta / 2);
}
AD_FORMULA huber_grad(T g, T x, T y, T delta) { return g * clip(x - y, -delta, delta); }
AD_FORMULA logit_loss(T x, T y) {
  const T soft = math::softening(x);
  return y * (relu(-x) + soft) + (1 - y) * (relu(x) + soft);
}
AD_FORMULA logit_loss_grad(T g, T x, T y) {
  const Logistic<T> p(x);
  return g * ((1 - y) * p.up - y * p.down);
}
AD_FORMULA probability_loss(T p, T y) { return (y - 1) * maximum(math::log(1 - p), T(-100)) - y * maximum(math::log(p), T(-100)); }
AD_FORMULA probability_loss_grad(T g, T p, T y) { return g * ((1 - y) / maximum(1 - p, T(1e-12)) - y / maximum(p, T(1e-12))); }

#undef AD_FORMULA
#undef AD_QUICK_FORMULA

}  // namespace ad::pointwise
