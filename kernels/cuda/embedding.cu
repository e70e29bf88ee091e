// Embedding on this rank's `owned` rows, of which `first` is the lowest. A block takes an id.
#include "device.cuh"

KERNEL embedding(T* out, u64* fault, const i64* ids, const T* weight, i64 width, i64 first, i64 owned,
                 i64 vocabulary) {
  const i64 id = ids[blockIdx.x];
  if (threadIdx.x == 0 && (id < 0 || id >= vocabulary)) refuse_id(fault, 1, id, vocabulary);
  const bool mine = first <= id && id < first + owned;
  EACH_QUAD(i, width) {
    store(out + blockIdx.x * width, i, width, mine ? load(weight + (id - first) * width, i, width) : Quad{});
  }
}

// Adds rows to `out` with neither atomics nor a sort: the block at an id's first occurrence adds
// all of that id's rows, in order. Every warp scans the ids for itself, 32 at a time.
KERNEL embedding_grad(A* out, const i64* ids, const T* rows, i64 count, i64 width, i64 first, i64 owned) {
  const i64 id = ids[blockIdx.x];
  if (id < first || id >= first + owned) return;
  A* sums = out + (id - first) * width;
  for (i64 begin = 0; begin < count; begin += 32) {
    const i64 mine = begin + threadIdx.x % 32;
    for (u32 hits = __ballot_sync(0xFFFFFFFFu, mine < count && ids[mine] == id); hits; hits &= hits - 1) {
      const i64 row = begin + __ffs(hits) - 1;
      if (row < blockIdx.x) return;
      EACH_QUAD(i, width) {
        Quad total = load(sums, i, width);
        const Quad term = load(rows + row * width, i, width);
        EACH_LANE total[lane] += term[lane];
        store(sums, i, width, total);
      }
    }
  }
}
