// The elementwise formulas as the GPU has them: those of pointwise.h, and the ones that the CPU
// leaves to NumPy.
#pragma once

#include "../pointwise.h"
#include "special.cuh"

namespace ad::formulas {

using namespace pointwise;

#define AD_FORMULA template <class X> AD_INLINE X
#define AD_LIBRARY(name) AD_FORMULA name(X x) { return ::name(x); }

AD_LIBRARY(floor) AD_LIBRARY(ceil) AD_LIBRARY(trunc) AD_LIBRARY(log2) AD_LIBRARY(log10) AD_LIBRARY(lgamma)
AD_LIBRARY(tan) AD_LIBRARY(sinh) AD_LIBRARY(cosh) AD_LIBRARY(asin) AD_LIBRARY(acos) AD_LIBRARY(atan)
AD_LIBRARY(asinh) AD_LIBRARY(acosh) AD_LIBRARY(atanh)
AD_FORMULA round(X x) { return ::rint(x); }
AD_FORMULA hypot(X x, X y) { return ::hypot(x, y); }
AD_FORMULA atan2(X x, X y) { return ::atan2(x, y); }
AD_FORMULA fmod(X x, X y) { return ::fmod(x, y); }
AD_FORMULA copysign(X x, X y) { return math::copysign(x, y); }
AD_FORMULA signbit(X x) { return math::copysign(X(1), x) < 0; }
AD_FORMULA isnan(X x) { return x != x; }
AD_FORMULA isinf(X x) { return math::abs(x) == X(__uint_as_float(0x7F800000u)); }
AD_FORMULA isfinite(X x) { return math::abs(x) < X(__uint_as_float(0x7F800000u)); }
AD_FORMULA normal_cdf(X x) { return ad::normal_cdf(x, bell_curve(x)); }
AD_FORMULA normal_cdf_grad(X g, X x) { return g * (X(0.39894228040143268) * bell_curve(x)); }
AD_FORMULA real(X x) { return x; }
AD_FORMULA conj(X x) { return x; }
AD_FORMULA imag(X) { return 0; }
AD_FORMULA rising_leaky_relu(X x, X slope) { return leaky_relu(x, slope); }

AD_FORMULA sin(X x) { return pointwise::sin<false>(x); }
AD_FORMULA sin_grad(X g, X x) { return pointwise::sin_grad<false>(g, x); }
AD_FORMULA cos(X x) { return pointwise::cos<false>(x); }
AD_FORMULA cos_grad(X g, X x) { return pointwise::cos_grad<false>(g, x); }
AD_FORMULA pow(X x, X y) { return pointwise::pow<false>(x, y); }

// For an exponent that is a number, and so the same in all threads.
AD_FORMULA number_pow(X x, X y) {
  if (y == 2) return raised<4>(x);
  if (y == 1) return x;
  if (y == 3) return raised<6>(x);
  if (y == -1) return raised<-2>(x);
  if (y == X(0.5)) return raised<1>(x);
  if (y == X(-0.5)) return raised<-1>(x);
  return pow(x, y);
}
AD_FORMULA pow_grad(X g, X x, X y) { return g * (y * number_pow(x, y - 1)); }
AD_FORMULA base_grad(X g, X x, X y) { return g * y * pow(y == 0 && x == 0 ? 1 : x, y - 1); }
AD_FORMULA exponent_grad(X g, X x, X out) { return g * out * math::log(x == 0 ? 1 : x); }

// As in Python and NumPy, both start from the exact fmod. CuPy rounds x / y first, so that its
// 1 // 0.1 is 10 and not 9.
AD_FORMULA remainder(X x, X y) {
  const X rest = fmod(x, y);
  if (rest == 0) return copysign(X(0), y);
  return (y < 0) != (rest < 0) ? rest + y : rest;
}
AD_FORMULA floor_divide(X x, X y) {
  if (y == 0) return x / y;
  const X rest = fmod(x, y), nearly = (x - rest) / y - X(rest != 0 && (y < 0) != (rest < 0));
  if (nearly == 0) return copysign(X(0), x / y);
  const X whole = floor(nearly);
  return nearly - whole > X(0.5) ? whole + 1 : whole;
}
AD_FORMULA floor_quotient(X x, X y) { return isinf(x) != 0 || isinf(y) != 0 ? x / y : floor_divide(x, y); }

AD_FORMULA tan_grad(X g, X out) { return g * (1 + out * out); }
AD_FORMULA sinh_grad(X g, X x) { return g * cosh(x); }
AD_FORMULA cosh_grad(X g, X x) { return g * sinh(x); }
AD_FORMULA asin_grad(X g, X x) { return g / math::sqrt((1 - x) * (1 + x)); }
AD_FORMULA acos_grad(X g, X x) { return asin_grad(-g, x); }
AD_FORMULA asinh_grad(X g, X x) { return g / hypot(x, X(1)); }
AD_FORMULA atan_grad(X g, X x) { return asinh_grad(asinh_grad(g, x), x); }
AD_FORMULA acosh_grad(X g, X x) { return g / (math::sqrt(x - 1) * math::sqrt(x + 1)); }
AD_FORMULA atanh_grad(X g, X x) { return g / ((1 - x) * (1 + x)); }
AD_FORMULA expm1_grad(X g, X x) { return g * math::exp(x); }
AD_FORMULA log1p_grad(X g, X x) { return g / (1 + x); }
AD_FORMULA log2_grad(X g, X x) { return g / (x * X(0.69314718055994531)); }
AD_FORMULA log10_grad(X g, X x) { return g / X(2.3025850929940457) / x; }
AD_FORMULA hypot_grad(X g, X x, X out) { return g * (x / (out == 0 ? 1 : out)); }
AD_FORMULA atan2_grad(X g, X x, X y) {
  const X radius = hypot(x, y);
  return hypot_grad(g, y, radius) / (radius == 0 ? 1 : radius);
}
AD_FORMULA atan2_divisor_grad(X g, X x, X y) { return -atan2_grad(g, y, x); }
AD_FORMULA copysign_grad(X g, X x, X out) { return g * sign(x) * sign(out); }
AD_FORMULA remainder_grad(X g, X x, X y) { return -g * floor_divide(x, y); }
AD_FORMULA fmod_grad(X g, X x, X y) { return -g * trunc(x / y); }
AD_FORMULA low_bound_grad(X g, X x, X low, X high) { return x < low && low <= high ? g : 0; }
AD_FORMULA high_bound_grad(X g, X x, X low, X high) { return x > high || high < low ? g : 0; }
AD_FORMULA slope_grad(X g, X x, X scaled) { return x > 0 ? 0 : g * scaled; }
AD_FORMULA logit_target_grad(X g, X x) { return -g * x; }
AD_FORMULA probability_target_grad(X g, X p) { return g * (maximum(log(1 - p), X(-100)) - maximum(log(p), X(-100))); }
AD_FORMULA weighted_sum(X x, X a, X y, X b) { return x * a + y * b; }
AD_FORMULA unless_less(X value, X x, X y) { return x < y ? 0 : value; }
AD_FORMULA rough_normal_quantile(X p) {
  const X t = sqrt(-2 * log(minimum(p, 1 - p))), top = X(2.515517) + t * (X(0.802853) + t * X(0.010328));
  const X z = t - top / (1 + t * (X(1.432788) + t * (X(0.189269) + t * X(0.001308))));
  return p < X(0.5) ? -z : z;
}

AD_FORMULA lgamma_grad(X g, X x) { return g * special::digamma(x); }
AD_FORMULA digamma(X x) { return special::digamma(x); }
AD_FORMULA digamma_grad(X g, X x) { return g * special::zeta(2, x); }
AD_FORMULA zeta(X s, X q) { return special::zeta(s, q); }
AD_FORMULA zeta_grad(X g, X q, X s) { return -g * s * special::zeta(s + 1, q); }
AD_FORMULA bessel_i(X x, X order, X scaled) { return special::bessel(x, order, scaled); }
AD_FORMULA bessel_i_grad(X g, X x, X out, X order, X scaled) {
  const double slope = (special::bessel(x, abs(order - 1), scaled) + special::bessel(x, order + 1, scaled)) / 2;
  return g * (scaled ? slope - sign(x) * out : slope);
}
AD_FORMULA fused_erfc(X x) { return ::erfc(double(x)); }
AD_FORMULA erfc_grad(X g, X x) { return error_function_grad(-g, x); }
AD_FORMULA fused_erfcx(X x) { return special::erfcx(x); }
AD_FORMULA erfcx_grad(X g, X x, X out) { return g * (2 * x * out - X(2 / special::kRootPi)); }
AD_FORMULA fused_log_ndtr(X x) { return special::log_ndtr(x); }
AD_FORMULA log_ndtr_grad(X g, X x) { return g * (special::kRootTwo / special::kRootPi) / special::erfcx(x / -special::kRootTwo); }
AD_FORMULA fused_erfinv(X x) { return special::erfinv(x); }
AD_FORMULA erfinv_grad(X g, X out) { return g / error_function_grad(X(1), out); }
AD_FORMULA fused_ndtri(X x) { return special::ndtri(x); }
AD_FORMULA ndtri_grad(X g, X out) { return g * exp(out * out / 2) * X(special::kRootTwo * special::kRootPi); }

#undef AD_FORMULA
#undef AD_LIBRARY

}  // namespace ad::formulas

// Each formula and its number of operands. backend/cuda/pointwise.py reads this list.
#define AD_FORMULAS(F)                                                                                     \
  F(positive, 1) F(negative, 1) F(add, 2) F(subtract, 2) F(multiply, 2) F(divide, 2) F(divisor_grad, 3)    \
  F(square, 1) F(square_grad, 2) F(reciprocal, 1) F(reciprocal_grad, 2) F(sqrt, 1) F(sqrt_grad, 2)         \
  F(rsqrt, 1) F(rsqrt_grad, 2) F(pow, 2) F(number_pow, 2) F(pow_grad, 3)                                   \
  F(base_grad, 3) F(exponent_grad, 3) F(normal_cdf_grad, 2) F(real, 1) F(conj, 1) F(imag, 1)               \
  F(equal, 2) F(not_equal, 2) F(less, 2) F(less_equal, 2) F(greater, 2) F(greater_equal, 2) F(attains, 2)  \
  F(isnan, 1) F(isinf, 1) F(isfinite, 1) F(signbit, 1) F(where, 3) F(sign, 1) F(abs, 1) F(abs_grad, 2)     \
  F(copysign, 2) F(copysign_grad, 3) F(maximum, 2) F(minimum, 2) F(maximum_grad, 3) F(clip, 3)             \
  F(clip_grad, 4) F(floor, 1) F(ceil, 1) F(trunc, 1) F(round, 1) F(floor_divide, 2) F(floor_quotient, 2)   \
  F(remainder, 2) F(remainder_grad, 3) F(fmod, 2) F(fmod_grad, 3)                                          \
  F(exp, 1) F(expm1, 1) F(expm1_grad, 2) F(log, 1) F(log1p, 1) F(log1p_grad, 2) F(log2, 1) F(log2_grad, 2) \
  F(log10, 1) F(log10_grad, 2) F(logaddexp, 2) F(logaddexp_grad, 3) F(shifted_exp_grad, 3) F(lgamma, 1)    \
  F(sin, 1) F(sin_grad, 2) F(cos, 1) F(cos_grad, 2) F(tan, 1) F(tan_grad, 2) F(sinh, 1) F(sinh_grad, 2)    \
  F(cosh, 1) F(cosh_grad, 2) F(tanh, 1) F(tanh_grad, 2) F(tanh_grad_grad, 3) F(asin, 1) F(asin_grad, 2)    \
  F(acos, 1) F(acos_grad, 2) F(atan, 1) F(atan_grad, 2) F(asinh, 1) F(asinh_grad, 2) F(acosh, 1)           \
  F(acosh_grad, 2) F(atanh, 1) F(atanh_grad, 2) F(hypot, 2) F(hypot_grad, 3) F(atan2, 2) F(atan2_grad, 3)  \
  F(atan2_divisor_grad, 3) F(error_function, 1) F(error_function_grad, 2) F(normal_cdf, 1)                 \
  F(relu, 1) F(relu_grad, 2) F(leaky_relu, 2) F(rising_leaky_relu, 2) F(leaky_relu_grad, 3) F(sigmoid, 1)  \
  F(sigmoid_grad, 2) F(elu, 4) F(elu_grad, 5) F(silu, 1) F(silu_grad, 2) F(softplus, 3)                    \
  F(softplus_grad, 4) F(mish, 1) F(mish_grad, 2) F(hardtanh, 3) F(hardtanh_grad, 4) F(hardsigmoid, 1)      \
  F(hardsigmoid_grad, 2) F(hardswish, 1) F(hardswish_grad, 2) F(gelu, 1) F(gelu_grad, 2) F(tanh_gelu, 1)   \
  F(tanh_gelu_grad, 2) F(squared_error, 2) F(squared_error_grad, 3) F(huber, 3) F(huber_grad, 4)           \
  F(logit_loss, 2) F(logit_loss_grad, 3) F(probability_loss, 2) F(probability_loss_grad, 3)                \
  F(threshold, 4) F(outside, 3) F(softshrink, 2) F(low_bound_grad, 4) F(high_bound_grad, 4)                \
  F(slope_grad, 3) F(logit_target_grad, 2) F(probability_target_grad, 2) F(weighted_sum, 4)                \
  F(unless_less, 3) F(rough_normal_quantile, 1) F(lgamma_grad, 2) F(digamma, 1) F(digamma_grad, 2)         \
  F(zeta, 2) F(zeta_grad, 3) F(bessel_i, 3) F(bessel_i_grad, 5) F(fused_erfc, 1) F(erfc_grad, 2)           \
  F(fused_erfcx, 1) F(erfcx_grad, 3) F(fused_log_ndtr, 1) F(log_ndtr_grad, 2) F(fused_erfinv, 1)           \
  F(erfinv_grad, 2) F(fused_ndtri, 1) F(ndtri_grad, 2)
