// Matrix products on one core with 256-bit vectors.
//
// BLAS zeroes the result and packs both operands before it multiplies, and a bias is one more pass.
// On a layer's modest matrices, fresh from memory, that is a quarter of the time. Here a block of
// the right operand is packed into the second-level cache, the left one is read where it lies
// unless it is transposed, and each tile of the result starts from the bias.
#pragma once

#include <memory>

#include "binding.h"
#include "panel.h"
#include "parallel.h"

namespace ad::cpu {

AD_BEGIN_INLINED
class Product {
  using Vector = Panel<float, 32>::Vector;
  using Operand = Matrix<const float>;
  static constexpr long kHeight = 6, kWidth = 16, kLine = 16;  // a tile, and a cache line
  static constexpr long kDepth = 512, kBlock = 256 * 256;      // the packed block of b
  static constexpr long kRows = 1536;                          // the most rows of a packed at once
  static constexpr float kZeros[kWidth] = {};

 public:
  // c = bias + a b. The bias is a row, or null.
  static void multiply(float* c, Operand a, Operand b, const float* bias) {
    const long depth = even_share(a.columns, kDepth, 8), width = even_share(b.columns, kBlock / depth, kWidth);
    const bool packs = a.column_stride != 1;
    const long rows = packs ? even_share(a.rows, kRows, kHeight) : a.rows, strip = depth * kHeight + kLine;
    const Scratch right(depth * width), left(packs ? rows / kHeight * strip : 0);
    for (long i0 = 0; i0 < a.rows; i0 += rows) {
      for (long d0 = 0; d0 < a.columns; d0 += depth) {
        const Operand part = a.block(i0, d0, rows, depth);
        if (packs) pack_left(left.data, strip, part);
        for (long j0 = 0; j0 < b.columns; j0 += width) {
          const Operand block = b.block(d0, j0, depth, width);
          pack_right(right.data, block);
          for (long i = 0; i < part.rows; i += kHeight) {
            float* to = c + (i0 + i) * b.columns + j0;
            const Strip s = {to, b.columns, d0 ? to : bias ? bias + j0 : nullptr, d0 ? b.columns : 0, right.data, block.columns, part.columns};
            const long height = std::min(kHeight, part.rows - i);
            const float* from = packs ? left.data + i / kHeight * strip : &part(i, 0);
            if (packs) sweep<kHeight, true>(s, from, 1, height, from + strip, depth);
            else sweep<kHeight, false>(s, from, part.row_stride, height, from + kHeight * part.row_stride, part.row_stride);
          }
        }
      }
    }
  }

 private:
  // Aligned to a cache line, and not cleared.
  struct Scratch {
    explicit Scratch(long size) : owner(new float[size + kLine]), data(owner.get() + -reinterpret_cast<size_t>(owner.get()) / sizeof(float) % kLine) {}
    std::unique_ptr<float[]> owner;
    float* data;
  };

  // A few rows of the result, across one packed block. `start` is what they begin from, or null.
  struct Strip {
    float* c;
    long c_row;
    const float* start;
    long start_row;
    const float* b;
    long width, depth;
  };

  // Fetches rows line by line, in the order of their addresses, which memory serves fastest.
  struct Ahead {
    const float* row;
    long stride, length, at = 0;
    void fetch(long lines) {
      for (long line = 0; line < lines; ++line) {
        __builtin_prefetch(row + at);
        if ((at += kLine) >= length) at = 0, row += stride;
      }
    }
  };

  // The size, a multiple of `unit`, of the fewest equal pieces of about `most` that cover `length`.
  static long even_share(long length, long most, long unit) {
    const long pieces = (length + most - 1) / most;
    return ((length + pieces - 1) / pieces + unit - 1) / unit * unit;
  }

  // Into panels of kWidth columns, the last one padded with zeros.
  static void pack_right(float* to, Operand b) {
    const bool by_rows = b.column_stride == 1, by_columns = b.row_stride == 1;
    const long depth = b.rows, whole_depth = depth / 8 * 8;
    const long whole_width = by_rows || by_columns ? b.columns / kWidth * kWidth : 0;
    for (long d = 0; by_rows && d < whole_depth; ++d) {
      for (long j = 0; j < whole_width; j += kWidth) {
        const float* from = b.data + d * b.row_stride + j;
        __builtin_prefetch(from + 8 * b.row_stride);
        Vector* line = (Vector*)(to + j * depth + d * kWidth);
        line[0] = ((const Vector*)from)[0], line[1] = ((const Vector*)from)[1];
      }
    }
    for (long j = 0; !by_rows && j < whole_width; j += 8) {
      const float* from = b.data + j * b.column_stride;
      Ahead ahead = {from + 8 * b.column_stride, b.column_stride, depth};
      for (long d = 0; d < whole_depth; d += 8) {
        ahead.fetch(4);
        transpose_8_by_8(to + j / kWidth * kWidth * depth + d * kWidth + j % kWidth, kWidth, from + d, b.column_stride);
      }
    }
    for (long j0 = 0; j0 < b.columns; j0 += kWidth) {
      for (long d = j0 < whole_width ? whole_depth : 0; d < depth; ++d) {
        for (long j = 0; j < kWidth; ++j) to[j0 * depth + d * kWidth + j] = j0 + j < b.columns ? b(d, j0 + j) : 0;
      }
    }
  }

  // Into strips of kHeight rows, `strip` apart. A vector is wider than a strip, and what it writes
  // past one column is replaced by the next.
  static void pack_left(float* to, long strip, Operand a) {
    for (long d0 = 0; d0 < a.columns; d0 += 8) {
      const long end = std::min(a.columns, d0 + 8);
      Ahead ahead = {a.data + end * a.column_stride, a.column_stride, a.rows};
      for (long i = 0, number = 0; i < a.rows; i += kHeight, ++number) {
        float* into = to + number * strip;
        if (a.row_stride == 1 && i + 8 <= a.rows && end == d0 + 8) {
          const float* from = a.data + i + d0 * a.column_stride;
#pragma GCC unroll 8
          for (long d = 0; d < 8; ++d) *(Vector*)(into + (d0 + d) * kHeight) = *(const Vector*)(from + d * a.column_stride);
          ahead.fetch(3);
          continue;
        }
        for (long d = d0; d < end; ++d) {
          for (long r = 0; r < std::min(kHeight, a.rows - i); ++r) into[d * kHeight + r] = a(i + r, d);
        }
      }
    }
  }

  // Meanwhile the kHeight rows at `next` are fetched, a few lines for each tile.
  template <long Height, bool Packed>
  static void sweep(Strip s, const float* a, long a_row, long height, const float* next, long next_row) {
    if (height >= Height) {
      const long lines = (s.depth + s.width - 1) / s.width;
      for (long j = 0, fetched = 0; j < s.width; j += kWidth) {
        for (long line = 0; line < lines && fetched <= s.depth; ++line, fetched += kLine) {
#pragma GCC unroll 6
          for (long r = 0; r < kHeight; ++r) __builtin_prefetch(next + r * next_row + fetched, 0, 2);
        }
        tile<Height, Packed>(s, j, a, Packed ? 1 : a_row);
      }
      height -= Height, a += Height * a_row, s.c += Height * s.c_row;
      if (s.start) s.start += Height * s.start_row;
    }
    if constexpr (Height > 1) {
      if (height) sweep<Height == 6 ? 4 : Height / 2, Packed>(s, a, a_row, height, next, next_row);
    }
  }

  template <long Height, bool Packed>
  static void tile(const Strip& s, long j, const float* a, long a_row) {
    Vector left[Height], right[Height];
    float* c = s.c + j;
#pragma GCC unroll 6
    for (long r = 0; r < Height; ++r) left[r] = right[r] = Vector{}, __builtin_prefetch(c + r * s.c_row + kWidth - 1, 1);
    const Vector* b = (const Vector*)(s.b + j * s.depth);
#pragma GCC unroll 8
    for (long d = 0; d < s.depth; ++d, b += 2, a += Packed ? kHeight : 1) {
      const Vector b0 = b[0], b1 = b[1];
#pragma GCC unroll 6
      for (long r = 0; r < Height; ++r) left[r] += a[r * a_row] * b0, right[r] += a[r * a_row] * b1;
    }
    const float* start = s.start ? s.start + j : kZeros;
#pragma GCC unroll 6
    for (long r = 0; r < Height; ++r, c += s.c_row, start += s.start_row) {
      if (__builtin_expect(j + kWidth <= s.width, true)) {
        ((Vector*)c)[0] = left[r] + ((const Vector*)start)[0], ((Vector*)c)[1] = right[r] + ((const Vector*)start)[1];
      } else {
        float sums[kWidth];
        ((Vector*)sums)[0] = left[r], ((Vector*)sums)[1] = right[r];
        for (long i = 0; i < s.width - j; ++i) c[i] = sums[i] + start[i];
      }
    }
  }
};
AD_END_INLINED

AD_AVX2 inline void multiply(Rows<float> out, Matrix<const float> a, Matrix<const float> b, const float* bias) {
  Product::multiply(out.data, a, b, bias);
}

// No dim may be empty in these three. Leading dims count as rows.
inline void matmul(Rows<float> out, Matrix<const float> x, Matrix<const float> y) { multiply(out, x, y, nullptr); }
inline void outer_sum(Rows<float> out, Matrix<const float> x, Matrix<const float> y) { multiply(out, x.transposed(), y, nullptr); }
inline void linear(Rows<float> out, Matrix<const float> x, Matrix<const float> weight, Rows<const float> bias) {
  multiply(out, x, weight.transposed(), bias.data);
}

}  // namespace ad::cpu
