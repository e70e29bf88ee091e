// Attention's masked softmax, between cuBLAS's products. A launch covers a band of `band` queries,
// from `begin` on, in every head, against the first `width` keys. A block takes a query.
#include "device.cuh"

// `heads` has two words for each head: where its mask starts, and its first dropout counter.
struct Query {
  i64 head, number, visible;
  const T* mask;
  bool mask_by_key;
  A scale;

  AD_INLINE Query(const T* masks, const u64* heads, i64 begin, i64 band, i64 width, i64 mask_stride,
                  bool mask_by_key, A scale, i64 diagonal)
      : head(blockIdx.x / u32(band)), number(begin + blockIdx.x % u32(band)), mask_by_key(mask_by_key), scale(scale) {
    visible = diagonal + number + 1 < width ? diagonal + number + 1 : width;
    mask = masks ? masks + heads[2 * head] + number * mask_stride : nullptr;
  }

  AD_INLINE Quad scores(const A* products, i64 i) const {
    Quad x = load(products, i, visible), added = {};
    if (mask && mask_by_key) added = load(mask, i, visible);
    else if (mask) EACH_LANE added[lane] = A(*mask);
    EACH_LANE x[lane] = i + lane < visible ? x[lane] * scale + added[lane] : minus_infinity();
    return x;
  }
};

// Query q sees keys up to diagonal + q. A query that sees nothing gets zeros.
KERNEL attention_softmax(T* weights, A* tops, A* totals, const A* products, const T* masks, const u64* heads,
                         i64 queries, i64 keys, i64 mask_stride, bool mask_by_key, A scale, i64 diagonal, u64 key,
                         u64 skip, u32 threshold, A boost, i64 begin, i64 band, i64 width) {
  const Query query(masks, heads, begin, band, width, mask_stride, mask_by_key, scale, diagonal);
  const i64 row = blockIdx.x * width;
  A top = minus_infinity(), total = 0;
  EACH_QUAD(i, query.visible) {
    const Quad x = query.scores(products + row, i);
    EACH_LANE top = larger(top, x[lane]);
  }
  top = block_max(top);
  const bool dead = top == minus_infinity();
  if (dead) top = 0;
  EACH_QUAD(i, query.visible) {
    const Quad x = query.scores(products + row, i);
    EACH_LANE total += exponential(x[lane] - top);
  }
  total = block_sum(total);
  if (dead) total = 1;
  if (threadIdx.x == 0) tops[query.head * queries + query.number] = top, totals[query.head * queries + query.number] = total;

  const Dropout<A> dropout = {key, threshold, boost};
  const u64 counter = heads[2 * query.head + 1] + skip + query.number * keys;
  const A inverse = 1 / total;
  EACH_QUAD(i, width) {
    Quad x = {};
    if (i < query.visible) {
      x = query.scores(products + row, i);
      EACH_LANE x[lane] = exponential(x[lane] - top) * inverse * (threshold ? dropout.factor(counter + i + lane) : boost);
    }
    store(weights + row, i, width, x);
  }
}

// `pulls` is upstream @ v.T. Gives the weights after dropout, and the gradient of the scores.
// That is left unscaled, since float16 would lose it.
KERNEL attention_softmax_grad(T* weights, T* slopes, const A* pulls, const T* upstream, const T* out, i64 value_width,
                              const A* tops, const A* totals, const A* products, const T* masks, const u64* heads,
                              i64 queries, i64 keys, i64 mask_stride, bool mask_by_key, A scale, i64 diagonal, u64 key,
                              u64 skip, u32 threshold, A boost, i64 begin, i64 band, i64 width) {
  const Query query(masks, heads, begin, band, width, mask_stride, mask_by_key, scale, diagonal);
  const i64 row = blockIdx.x * width, position = query.head * queries + query.number;
  A along = 0;
  EACH_QUAD(i, value_width) {
    const Quad g = load(upstream + position * value_width, i, value_width);
    const Quad y = load(out + position * value_width, i, value_width);
    EACH_LANE along += g[lane] * y[lane];
  }
  along = block_sum(along);

  const Dropout<A> dropout = {key, threshold, boost};
  const u64 counter = heads[2 * query.head + 1] + skip + query.number * keys;
  const A top = tops[position], inverse = 1 / totals[position];
  EACH_QUAD(i, width) {
    Quad x = {}, pull = {};
    if (i < query.visible) {
      x = query.scores(products + row, i), pull = load(pulls + row, i, query.visible);
      EACH_LANE {
        const A weight = exponential(x[lane] - top) * inverse;
        const A kept = threshold ? dropout.factor(counter + i + lane) : boost;
        x[lane] = weight * kept, pull[lane] = weight * (pull[lane] * kept - along);
      }
    }
    store(weights + row, i, width, x);
    store(slopes + row, i, width, pull);
  }
}
