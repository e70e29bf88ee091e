// Scalar formulas shared by the CPU and CUDA kernels. NVRTC has no standard headers, so this file
// includes none; on the CPU, <cmath> comes first.
#pragma once

#ifdef __CUDACC__
#define AD_INLINE __device__ __forceinline__
#else
#define AD_INLINE inline
#endif

namespace ad {

using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

AD_INLINE double exponential(double x) { return ::exp(x); }

#ifdef __CUDACC__
AD_INLINE float exponential(float x) { return ::expf(x); }
#else
// Free of branches and calls, so that loops over it vectorise. Within 2 ulp, and 0 below e^-86.5.
AD_INLINE float exponential(float x) {
  const float rounder = 12582912.0f;  // adding 1.5 * 2^23 leaves the integer in the low bits
  const float shifted = x * 1.44269504f + rounder, n = shifted - rounder;
  const float r = (x - n * 0.693359375f) + n * 2.12194440e-4f;
  float p = 2 * 1.392962074e-3f;
  p = p * r + 2 * 8.359886127e-3f;
  p = p * r + 2 * 4.166650328e-2f;
  p = p * r + 2 * 1.666659821e-1f;
  p = ((p * r + 1) * r + 2) * r + 2;  // 2 e^r, so that the scale 2^(n - 1) stays finite
  const float scale = __builtin_bit_cast(float, (__builtin_bit_cast(u32, shifted) + 126u) << 23);
  // Masks, since the compiler would repeat whatever follows for each arm of a conditional.
  const u32 low = -u32(x < -86.5f), high = -u32(x > 88.7228f), infinity = 0x7F800000;
  return __builtin_bit_cast(float, (__builtin_bit_cast(u32, p * scale) & ~(low | high)) | (high & infinity));
}
#endif

// The standard normal distribution function at x, given bell = exp(-x^2 / 2).
AD_INLINE double normal_cdf(double x, double) { return 0.5 * ::erfc(x * -0.70710678118654752); }

// The tail is bell times a minimax polynomial in t, with relative error 1.3e-7.
AD_INLINE float normal_cdf(float x, float bell) {
  const float t = 1 / (1 + 0.3f * ::fabsf(x));
  float p = 3.593309690e-2f;
  p = p * t - 1.582819113e-1f;
  p = p * t + 2.082171794e-1f;
  p = p * t - 5.540391936e-2f;
  p = p * t + 1.294747015e-1f;
  p = p * t + 9.963577606e-2f;
  p = p * t + 1.207986412e-1f;
  p = p * t + 1.196263708e-1f;
  const float tail = bell * t * p;
  return x < 0 ? tail : 1 - tail;
}

template <class T>
AD_INLINE T bell_curve(T x) {
  return exponential(T(-0.5) * x * x);
}

// (1 + tanh(u)) / 2 for GELU's tanh form, as a logistic function.
template <class T>
AD_INLINE T tanh_gate(T x) {
  return 1 / (1 + exponential(x * (T(-2 * 0.79788456080286536) + T(-2 * 0.79788456080286536 * 0.044715) * (x * x))));
}

template <bool Tanh, class T>
AD_INLINE T gelu(T x) {
  return x * (Tanh ? tanh_gate(x) : normal_cdf(x, bell_curve(x)));
}

template <bool Tanh, class T>
AD_INLINE T gelu_slope(T x) {
  if (Tanh) {
    const T gate = tanh_gate(x), inner = T(2 * 0.79788456080286536) + T(6 * 0.79788456080286536 * 0.044715) * (x * x);
    return gate + x * gate * (1 - gate) * inner;
  }
  const T bell = bell_curve(x);
  return normal_cdf(x, bell) + x * T(0.39894228040143268) * bell;
}

struct Words {
  u32 first, second;
};

template <int A, int B, int C, int D>
AD_INLINE void threefry_rounds(Words& x, u32 first_key, u32 second_key) {
  x.first += x.second, x.second = (x.second << A | x.second >> (32 - A)) ^ x.first;
  x.first += x.second, x.second = (x.second << B | x.second >> (32 - B)) ^ x.first;
  x.first += x.second, x.second = (x.second << C | x.second >> (32 - C)) ^ x.first;
  x.first += x.second, x.second = (x.second << D | x.second >> (32 - D)) ^ x.first;
  x.first += first_key, x.second += second_key;
}

// Threefry2x32-20. Low halves come first in key and counter.
AD_INLINE Words threefry(u64 key, u64 counter) {
  const u32 k0 = u32(key), k1 = u32(key >> 32), k2 = k0 ^ k1 ^ 0x1BD11BDAu;
  Words x = {u32(counter) + k0, u32(counter >> 32) + k1};
  threefry_rounds<13, 15, 26, 6>(x, k1, k2 + 1);
  threefry_rounds<17, 29, 16, 24>(x, k2, k0 + 2);
  threefry_rounds<13, 15, 26, 6>(x, k0, k1 + 3);
  threefry_rounds<17, 29, 16, 24>(x, k1, k2 + 4);
  threefry_rounds<13, 15, 26, 6>(x, k2, k0 + 5);
  return x;
}

// A uniform in [0, 1) with `bits` random bits.
AD_INLINE double uniform(Words x, int bits) {
  return double(i64((u64(x.first) << 32 | x.second) >> (64 - bits))) / double(i64(1) << bits);
}

// Box-Muller.
AD_INLINE double normal(Words x) {
  const double unit = 1.0 / 4294967296.0;
  return ::sqrt(-2 * ::log((x.first + 0.5) * unit)) * ::cos(x.second * (6.283185307179586 * unit));
}

template <class T>
struct Dropout {
  u64 key;
  u32 threshold;
  T scale;
  AD_INLINE T factor(u64 index) const { return threefry(key, index).first >= threshold ? scale : 0; }
};

// One Adam step. The host works out the coefficients in double precision.
template <class T>
struct Adam {
  T shrink;      // 1 - rate * decoupled decay
  T stride;      // rate / (1 - beta1^step)
  T correction;  // 1 / sqrt(1 - beta2^step)
  T rest1, beta2, rest2, eps, l2;  // rest = 1 - beta

  AD_INLINE void update(T& weight, T grad, T& mean, T& square) const {
    grad = l2 != 0 ? grad + l2 * weight : grad;
    mean += rest1 * (grad - mean);
    square = beta2 * square + rest2 * grad * grad;
    weight = weight * shrink - stride * mean / (root(square) * correction + eps);
  }
  static AD_INLINE float root(float x) { return ::sqrtf(x); }
  static AD_INLINE double root(double x) { return ::sqrt(x); }
};

}  // namespace ad
