// Pools over up to three dims. A thread takes one element of the result, so nothing is added
// atomically. Arrays have under 2^31 elements, since division in 64 bits is slow.
#include "device.cuh"

// `stops` windows over `rows` rows, of which the first starts at `offset`, which padding makes negative.
struct Sweep {
  int size, stride, dilation, offset, rows, stops;

  // Calls `take(tap, row)` for the rows under window `at` that exist. If `Back`, it calls
  // `take(tap, stop)` for the windows that have a tap on row `at`.
  template <bool Back, class Take>
  AD_INLINE void each(int at, Take take) const {
    if constexpr (Back) {
      const int last = at < offset ? -1 : (at - offset) / stride;
      for (int stop = last < stops ? last : stops - 1; stop >= 0; --stop) {
        const int within = at - offset - stop * stride, tap = dilation == 1 ? within : within / dilation;
        if (tap >= size) return;
        if (tap * dilation == within) take(tap, stop);
      }
    } else {
      for (int tap = 0, row = offset + at * stride; tap < size; ++tap, row += dilation)
        if (0 <= row && row < rows) take(tap, row);
    }
  }

  AD_INLINE int length(bool of_rows) const { return of_rows ? rows : stops; }
};

struct Windows {
  Sweep depth, height, width;

  AD_INLINE int taps() const { return depth.size * height.size * width.size; }

  // Calls `take(tap, element)` in the order of the taps: for the image's elements under window
  // `number`, or if `Back` for the windows over the image's element `number`.
  template <bool Back, class Take>
  AD_INLINE void each(int number, Take take) const {
    const int line = number / width.length(Back), level = line / height.length(Back), plane = level / depth.length(Back);
    depth.each<Back>(level % depth.length(Back), [&](int i, int z) {
      height.each<Back>(line % height.length(Back), [&](int j, int y) {
        const int start = ((plane * depth.length(!Back) + z) * height.length(!Back) + y) * width.length(!Back);
        width.each<Back>(number % width.length(Back), [&](int k, int x) { take((i * height.size + j) * width.size + k, start + x); });
      });
    });
  }
};

KERNEL window_sum(T* out, const T* in, i64 size, Windows windows) {
  if (thread_number() >= size) return;
  A total = 0;
  windows.each<false>(thread_number(), [&](int, int element) { total += A(in[element]); });
  out[thread_number()] = T(total);
}

// A NaN wins, and of equals the first. Its tap goes to `taps` or `wide_taps`, unless both are null.
KERNEL window_max(T* out, u8* taps, i32* wide_taps, const T* in, i64 size, Windows windows) {
  if (thread_number() >= size) return;
  const int none = windows.taps();
  A peak = minus_infinity();
  int first = none;
  windows.each<false>(thread_number(), [&](int tap, int element) {
    const A x = A(in[element]);
    if (first == none || x > peak || (x != x && peak == peak)) peak = x, first = tap;
  });
  out[thread_number()] = T(peak);
  if (taps) taps[thread_number()] = first;
  if (wide_taps) wide_taps[thread_number()] = first;
}

// Each window's value goes to its tap in `taps` or `wide_taps`, or to all if both are null.
KERNEL window_spread(T* out, const u8* taps, const i32* wide_taps, const T* in, i64 size, Windows windows) {
  if (thread_number() >= size) return;
  A total = 0;
  windows.each<true>(thread_number(), [&](int tap, int window) {
    if (taps ? taps[window] == tap : !wide_taps || wide_taps[window] == tap) total += A(in[window]);
  });
  out[thread_number()] = T(total);
}
