// What the CUDA kernels share. Each .cu file is compiled once for each storage type T, named by
// AD_STORAGE, and computes in A. NVRTC has no standard headers, so none is included.
//
// Grids and blocks have one dim, and a block is 1 to 8 whole warps. The launcher reads each
// KERNEL's parameter list, so its types come from the table in autodist/backend/cuda/launch.py.
#pragma once

#include "../formulas.h"

#define KERNEL extern "C" __global__ void __launch_bounds__(256)
#define EACH_LANE _Pragma("unroll") for (int lane = 0; lane < 4; ++lane)

namespace ad {

struct float16 {
  unsigned short bits;
  float16() = default;
#if defined(__NVCC__) || defined(__CUDACC_RTC__)
  AD_INLINE explicit float16(float x) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x)); }
  AD_INLINE explicit operator float() const {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
  }
#else
  explicit float16(float x) : bits(__builtin_bit_cast(unsigned short, _Float16(x))) {}
  explicit operator float() const { return __builtin_bit_cast(_Float16, bits); }
#endif
};

struct bfloat16 {
  unsigned short bits;
  bfloat16() = default;
  AD_INLINE explicit bfloat16(float x) {
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
#else
    const u32 word = __float_as_uint(x);
    bits = x != x ? 0x7FC0 : (word + 0x7FFF + (word >> 16 & 1)) >> 16;  // to nearest, ties to even
#endif
  }
  AD_INLINE explicit operator float() const { return __uint_as_float(u32(bits) << 16); }
};

using u8 = unsigned char;
using i32 = int;
using float32 = float;
using float64 = double;

template <class S> struct Accumulator { using type = float; };
template <> struct Accumulator<double> { using type = double; };

#ifndef AD_STORAGE
#define AD_STORAGE float32
#endif
using T = AD_STORAGE;
using A = Accumulator<T>::type;

// Addresses and sizes of many arrays. It travels by value, so nothing is copied to the device.
struct Table {
  u64 words[384];
};

// In a table whose entries of `words` words each begin with their first block: this block's entry.
AD_INLINE u32 entry_of_block(const Table& table, u32 entries, u32 words) {
  u32 low = 0;
  for (u32 high = entries; high - low > 1;) {
    const u32 middle = (low + high) / 2;
    if (table.words[words * middle] <= blockIdx.x) low = middle;
    else high = middle;
  }
  return words * low;
}

AD_INLINE A minus_infinity() { return A(__uint_as_float(0xFF800000u)); }
AD_INLINE float logarithm(float x) { return ::logf(x); }
AD_INLINE double logarithm(double x) { return ::log(x); }
AD_INLINE float root(float x) { return ::sqrtf(x); }
AD_INLINE double root(double x) { return ::sqrt(x); }

// A thread works on four neighbouring elements, which move in one instruction where they are
// aligned. Which thread gets which elements never depends on alignment, and so no result does.
struct Quad {
  A at[4];
  AD_INLINE A& operator[](int lane) { return at[lane]; }
  AD_INLINE A operator[](int lane) const { return at[lane]; }
};

template <class S>
struct alignas(sizeof(S) < 4 ? 4 * sizeof(S) : 16) Packed {
  S at[4];
};

template <class S>
AD_INLINE bool packs(const S* array, i64 i, i64 size) {
  return i + 4 <= size && reinterpret_cast<u64>(array + i) % alignof(Packed<S>) == 0;
}

// Elements i to i + 3, with `beyond` for those past `size`.
template <class S>
AD_INLINE Quad load(const S* array, i64 i, i64 size, A beyond = 0) {
  Quad quad;
  if (packs(array, i, size)) {
    const Packed<S> packed = *reinterpret_cast<const Packed<S>*>(array + i);
    EACH_LANE quad[lane] = A(packed.at[lane]);
  } else {
    EACH_LANE quad[lane] = i + lane < size ? A(array[i + lane]) : beyond;
  }
  return quad;
}

template <class S>
AD_INLINE void store(S* array, i64 i, i64 size, const Quad& quad) {
  if (packs(array, i, size)) {
    Packed<S> packed;
    EACH_LANE packed.at[lane] = S(quad[lane]);
    *reinterpret_cast<Packed<S>*>(array + i) = packed;
  } else {
    EACH_LANE if (i + lane < size) array[i + lane] = S(quad[lane]);
  }
}

AD_INLINE i64 thread_number() { return i64(blockIdx.x) * blockDim.x + threadIdx.x; }

// In a kernel that gives each row a block: this thread's quads of the row.
#define EACH_QUAD(i, width) for (i64 i = 4 * threadIdx.x; i < (width); i += 4 * blockDim.x)

// Unlike fmax, this keeps a NaN.
AD_INLINE A larger(A x, A y) { return x > y || x != x ? x : y; }

// Every thread of the block must call this, and all get the same bits.
template <bool Max>
AD_INLINE A across_block(A x) {
  __shared__ A of_warp[8];
  for (int distance = 16; distance; distance /= 2) {
    const A other = __shfl_xor_sync(0xFFFFFFFFu, x, distance);
    x = Max ? larger(x, other) : x + other;
  }
  if (blockDim.x == 32) return x;
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = x;
  __syncthreads();
  x = of_warp[0];
  for (u32 warp = 1; warp < blockDim.x / 32; ++warp) x = Max ? larger(x, of_warp[warp]) : x + of_warp[warp];
  __syncthreads();  // the next call writes of_warp again
  return x;
}

AD_INLINE A block_sum(A x) { return across_block<false>(x); }
AD_INLINE A block_max(A x) { return across_block<true>(x); }

AD_INLINE A row_top(const T* x, i64 width) {
  A top = minus_infinity();
  EACH_QUAD(i, width) {
    const Quad quad = load(x, i, width, minus_infinity());
    EACH_LANE top = larger(top, quad[lane]);
  }
  return block_max(top);
}

AD_INLINE A row_exp_sum(const T* x, i64 width, A top) {
  A total = 0;
  EACH_QUAD(i, width) {
    const Quad quad = load(x, i, width);
    EACH_LANE if (i + lane < width) total += exponential(quad[lane] - top);
  }
  return block_sum(total);
}

// Whether this block is the last of the `blocks` that share a ticket, which then returns to 0. What
// the others wrote before their calls is then in memory, where a volatile read finds it.
AD_INLINE bool ends_last(u32* ticket, u32 blocks) {
  __shared__ bool is_last;
  __threadfence();
  __syncthreads();
  if (threadIdx.x == 0) is_last = atomicInc(ticket, blocks - 1) == blocks - 1;
  __syncthreads();
  if (is_last) __threadfence();
  return is_last;
}

// Sums `term(row, column)`, a quad, down the rows, in one launch and in an order that the shapes fix.
//
// The columns are cut into strips of `across` quads, and the rows into `parts`. A block of 256 threads
// takes one part of one strip, and leaves its sums in `partial`. The last block of a strip to end,
// whichever that is, adds up the parts.
struct Columns {
  i64 rows, width;
  u32 across, parts;

  AD_INLINE i64 column() const { return 4 * (i64(blockIdx.x / parts) * across + threadIdx.x % across); }

  // Rows `begin` to `end`. The threads of the block's first row get the total.
  template <class Term>
  AD_INLINE Quad block_total(i64 begin, i64 end, Term term) const {
    __shared__ Quad totals[256];
    const u32 down = 256 / across;
    const i64 at = column();
    Quad total = {};
    for (i64 row = begin + threadIdx.x / across; row < end && at < width;) {
      Quad run = {};  // short runs round less than one long sum
      _Pragma("unroll 4") for (int count = 0; count < 32 && row < end; ++count, row += down) {
        const Quad x = term(row, at);
        EACH_LANE run[lane] += x[lane];
      }
      EACH_LANE total[lane] += run[lane];
    }
    totals[threadIdx.x] = total;
    __syncthreads();
    for (u32 other = threadIdx.x + across; threadIdx.x < across && other < 256; other += across)
      EACH_LANE total[lane] += totals[other][lane];
    return total;
  }

  template <class S, class Term>
  AD_INLINE void sum(S* out, A* partial, u32* tickets, Term term) const {
    const u32 strip = blockIdx.x / parts, part = blockIdx.x % parts;
    const bool stores = threadIdx.x < across && column() < width;
    Quad total = block_total(rows * part / parts, rows * (part + 1) / parts, term);
    if (parts > 1) {
      if (stores) store(partial + part * width, column(), width, total);
      if (!ends_last(tickets + strip, parts)) return;
      const volatile A* const others = partial;  // past this multiprocessor's cache
      total = block_total(0, parts, [&](i64 row, i64 at) {
        Quad x = {};
        EACH_LANE if (at + lane < width) x[lane] = others[row * width + at + lane];
        return x;
      });
    }
    if (stores) store(out, column(), width, total);
  }
};

// Whether an attention mask takes the place of its score. cuDNN could keep no score beside such a
// mask, and its blocks meet ours, so both follow this rule in the dtypes that it takes.
AD_INLINE bool swamps(A mask) { return sizeof(T) == 2 && mask <= A(-0x1p20f); }

// Notes the first bad id as (op, id, vocabulary). The host raises when it next waits for a value.
AD_INLINE void refuse_id(u64* fault, u64 op, i64 id, i64 vocabulary) {
  if (atomicCAS(fault, 0ULL, op) == 0) fault[1] = u64(id), fault[2] = u64(vocabulary);
}

}  // namespace ad

using namespace ad;
