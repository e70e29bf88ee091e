// The innermost loops of attention: a panel two vectors wide, and a transpose.
#pragma once

#include <type_traits>

#include "parallel.h"

AD_BEGIN_INLINED
namespace ad::cpu {

template <class T, int VectorBytes>
struct Panel {
  typedef T Vector __attribute__((vector_size(VectorBytes), aligned(sizeof(T)), may_alias));
  static constexpr long kWidth = 2 * VectorBytes / sizeof(T);
  static constexpr T kZeros[kWidth] = {};

  // c = start + a b, where a is rows by depth, and the others are kWidth wide. Each pointer is
  // followed by its strides. Six rows at a time fill twelve of the sixteen vector registers.
  template <int Height = 6>
  static void multiply(T* c, long c_row, const T* start, long start_row, const T* a, long a_row, long a_depth,
                       const T* b, long b_row, long rows, long depth) {
    for (; rows >= Height && (Height < 6 || rows != 8); rows -= Height) {  // 8 rows go best as 4 and 4
      Vector left[Height], right[Height];
#pragma GCC unroll 6
      for (int r = 0; r < Height; ++r) {
        left[r] = ((const Vector*)(start + r * start_row))[0];
        right[r] = ((const Vector*)(start + r * start_row))[1];
      }
      for (long d = 0; d < depth; ++d) {
        const Vector b0 = ((const Vector*)(b + d * b_row))[0], b1 = ((const Vector*)(b + d * b_row))[1];
#pragma GCC unroll 6
        for (int r = 0; r < Height; ++r) {
          const T factor = a[r * a_row + d * a_depth];
          left[r] += factor * b0, right[r] += factor * b1;
        }
      }
#pragma GCC unroll 6
      for (int r = 0; r < Height; ++r) ((Vector*)(c + r * c_row))[0] = left[r], ((Vector*)(c + r * c_row))[1] = right[r];
      a += Height * a_row, c += Height * c_row, start += Height * start_row;
    }
    if constexpr (Height > 1) {
      multiply<Height == 6 ? 4 : Height / 2>(c, c_row, start, start_row, a, a_row, a_depth, b, b_row, rows, depth);
    }
  }
};

#if defined(__clang__) || __GNUC__ >= 12
#define AD_SHUFFLE __builtin_shufflevector
#else
#define AD_SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (int __attribute__((vector_size(32)))){__VA_ARGS__})
#endif

inline void transpose_8_by_8(float* to, long to_row, const float* from, long from_row) {
  using Vector = Panel<float, 32>::Vector;
  Vector x[8], y[8];
#pragma GCC unroll 8
  for (int i = 0; i < 8; ++i) x[i] = *(const Vector*)(from + i * from_row);
#pragma GCC unroll 8
  for (int i = 0; i < 8; i += 2) {  // single elements change places, then pairs, then halves
    y[i] = AD_SHUFFLE(x[i], x[i + 1], 0, 8, 1, 9, 4, 12, 5, 13);
    y[i + 1] = AD_SHUFFLE(x[i], x[i + 1], 2, 10, 3, 11, 6, 14, 7, 15);
  }
#pragma GCC unroll 8
  for (int i = 0; i < 4; ++i) {
    const int first = i / 2 * 4 + i % 2;
    x[2 * i] = AD_SHUFFLE(y[first], y[first + 2], 0, 1, 8, 9, 4, 5, 12, 13);
    x[2 * i + 1] = AD_SHUFFLE(y[first], y[first + 2], 2, 3, 10, 11, 6, 7, 14, 15);
  }
#pragma GCC unroll 8
  for (int i = 0; i < 4; ++i) {
    *(Vector*)(to + i * to_row) = AD_SHUFFLE(x[i], x[i + 4], 0, 1, 2, 3, 8, 9, 10, 11);
    *(Vector*)(to + (i + 4) * to_row) = AD_SHUFFLE(x[i], x[i + 4], 4, 5, 6, 7, 12, 13, 14, 15);
  }
}

// `from` is rows by columns, and `to` is columns by rows.
template <class T>
inline void transpose(T* to, long to_row, const T* from, long from_row, long rows, long columns) {
  long whole_rows = 0, whole_columns = 0;
  if constexpr (std::is_same_v<T, float>) {
    whole_rows = rows / 8 * 8, whole_columns = columns / 8 * 8;
    for (long i = 0; i < whole_rows; i += 8) {
      for (long j = 0; j < whole_columns; j += 8) transpose_8_by_8(to + j * to_row + i, to_row, from + i * from_row + j, from_row);
    }
  }
  for (long i = 0; i < rows; ++i) {
    for (long j = i < whole_rows ? whole_columns : 0; j < columns; ++j) to[j * to_row + i] = from[i * from_row + j];
  }
}

}  // namespace ad::cpu
AD_END_INLINED
