// Threefry, counted by global element index. A thread takes a quad of a part, which is made of
// runs of `run` consecutive elements that begin at `starts`.
#include "device.cuh"

AD_INLINE u64 global_index(const u64* starts, i64 run, i64 i) {
  return i < run ? starts[0] + i : starts[i / run] + i % run;
}

#define EACH_COUNTER(i)                                                         \
  EACH_LANE if (const i64 i = 4 * thread_number() + lane; i < size)             \
    if (const u64 counter = global_index(starts, run, i) + skip; true)

KERNEL draw_uniform(T* out, const u64* starts, i64 run, i64 size, u64 key, u64 skip, u32 bits) {
  EACH_COUNTER(i) out[i] = T(A(uniform(threefry(key, counter), bits)));
}

KERNEL draw_normal(T* out, const u64* starts, i64 run, i64 size, u64 key, u64 skip) {
  EACH_COUNTER(i) out[i] = T(A(normal(threefry(key, counter))));
}

KERNEL draw_integers(u64* out, const u64* starts, i64 run, i64 size, u64 key, u64 skip, u64 low, u64 span) {
  EACH_COUNTER(i) {
    const Words words = threefry(key, counter);
    out[i] = (u64(words.first) << 32 | words.second) % span + low;
  }
}

KERNEL dropout(T* out, const u64* starts, i64 run, i64 size, u64 key, u64 skip, const T* in, u32 threshold, A boost) {
  const Dropout<A> mask = {key, threshold, boost};
  Quad x = load(in, 4 * thread_number(), size);
  EACH_COUNTER(i) x[lane] *= mask.factor(counter);
  store(out, 4 * thread_number(), size, x);
}
