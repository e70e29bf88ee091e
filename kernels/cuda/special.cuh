// Special functions, in float64 whatever is stored. Each follows its reference in
// autodist/ops/array/gamma.py or error_functions.py, which say how it works.
#pragma once

#include "../pointwise.h"

// Their loops are long, so a kernel has one copy and not one for each element of a thread.
#define AD_SPECIAL static __device__ __attribute__((noinline, unused)) double

namespace ad::special {

constexpr double kPi = 3.14159265358979324, kRootPi = 1.77245385090551603, kRootTwo = 1.41421356237309505;
constexpr int kShift = 10, kBernoullis = 8;

AD_INLINE double infinity() { return __uint_as_float(0x7F800000u); }
AD_INLINE double not_a_number() { return __uint_as_float(0x7FC00000u); }

// B2, B4 and so on, from k = 1.
AD_INLINE double bernoulli(int k) {
  const double numbers[] = {1. / 6, -1. / 30, 1. / 42, -1. / 30, 5. / 66, -691. / 2730, 7. / 6, -3617. / 510};
  return numbers[k - 1];
}

AD_SPECIAL digamma(double x) {
  const double start = x < 0 ? 1 - x : x, z = start + kShift;
  double series = 0, steps = 0;
  for (int k = kBernoullis; k; --k) series = (series + bernoulli(k) / (2 * k)) / (z * z);
  for (int k = 1; k < kShift; ++k) steps += 1 / (start + k);
  const double value = ::log(z) - 0.5 / z - series - 1 / start - steps, offset = x - ::rint(x);
  if (!(x < 0)) return value;
  return offset == 0 ? not_a_number() : value - kPi / ::tan(kPi * offset);
}

AD_SPECIAL euler_maclaurin(double s, double q) {
  const double z = q + kShift, power = ::pow(z, -s);
  double total = 0, term = s * power / z / 2;
  for (int k = 0; k < kShift; ++k) total += ::pow(q + k, -s);
  total = total + ::pow(z, 1 - s) / (s - 1) + power / 2;
  for (int k = 1; k <= kBernoullis && power != 0; ++k) {
    total += term * bernoulli(k);
    term *= (s + 2 * k - 1) / z * ((s + 2 * k) / z) / ((2 * k + 1) * (2 * k + 2));
  }
  return total;
}

AD_INLINE double zeta(double s, double q) {
  const double first = q > 0 ? q : q - ::floor(q);
  if (s < 1) return not_a_number();
  if (s == 1 || first == 0) return infinity();
  const double value = euler_maclaurin(s, first);
  if (q > 0) return value;
  return value + ::pow(-1.0, s) * (euler_maclaurin(s, ::ceil(q) - q) - euler_maclaurin(s, 1 - q));
}

AD_SPECIAL bessel(double x, int order, bool scaled) {
  const double size = ::fabs(x);
  double value = 1;
  if (size < 20) {
    for (int k = 39; k; --k) value = 1 + value * (size * size / 4) / (k * (k + order));
    for (int k = 1; k <= order; ++k) value *= size / 2 / k;
    value *= ::exp(-size);
  } else {
    for (int k = 23; k; --k) value = 1 + value * ((2 * k - 1) * (2 * k - 1) - 4 * order * order) / (8 * k) / size;
    value /= ::sqrt(2 * kPi * size);
  }
  if (!scaled) value *= ::exp(size);
  return order % 2 ? ::copysign(value, x) : value;
}

AD_SPECIAL erfcx(double x) {
  if (!(x > 20)) return ::exp(x * x) * ::erfc(x);
  double series = 1;
  for (int k = 8; k; --k) series = 1 - series * (k - 0.5) / (x * x);
  return series / kRootPi / x;
}

AD_INLINE double log_ndtr(double x) {
  return x < -1 ? ::log(erfcx(x / -kRootTwo) / 2) - x * x / 2 : ::log1p(::erfc(x / kRootTwo) / -2);
}

AD_SPECIAL lower_quantile(double p) {
  if (p == 0 || p == 0.5) return p == 0 ? -infinity() : 0;
  const double target = ::log(p);
  double z = -::sqrt(-2 * target);
  for (int step = 0; step < 7; ++step) {
    const double ratio = erfcx(z / -kRootTwo) / 2;
    z -= (::log(ratio) - z * z / 2 - target) * ratio * (kRootTwo * kRootPi);
  }
  return z;
}

AD_INLINE double ndtri(double p) { return ::copysign(lower_quantile(p < 0.5 ? p : 1 - p), p - 0.5); }

AD_INLINE double erfinv(double y) {
  const double x = ::copysign(lower_quantile((1 - ::fabs(y)) / 2) / kRootTwo, y);
  return ::fabs(y) < 0.5 ? x - (::erf(x) - y) * ::exp(x * x) * (kRootPi / 2) : x;
}

}  // namespace ad::special
