// Attention's masked softmax, between cuBLAS's products. A launch covers a band of `band` queries,
// from `begin` on, in every head, against `width` keys from `first` on. A block takes a query.
#include "device.cuh"

// `heads` has three words for each head: where its mask starts, its first dropout counter, and its
// row of the segments' ids. Query q sees key k if k - q is from `low` to `high`.
struct Query {
  i64 head, number, from, visible, id;
  const T* mask;
  const i64* ids;
  bool mask_by_key;
  A scale;

  AD_INLINE Query(const T* masks, const i64* query_ids, const i64* key_ids, const u64* heads, i64 queries, i64 keys,
                  i64 mask_stride, bool mask_by_key, A scale, i64 low, i64 high, i64 begin, i64 band, i64 first, i64 width)
      : head(blockIdx.x / u32(band)), number(begin + blockIdx.x % u32(band)), mask_by_key(mask_by_key), scale(scale) {
    from = number + low - first;
    visible = number + high + 1 - first < width ? number + high + 1 - first : width;
    mask = masks ? masks + heads[3 * head] + number * mask_stride + (mask_by_key ? first : 0) : nullptr;
    ids = key_ids ? key_ids + heads[3 * head + 2] * keys + first : nullptr;
    id = key_ids ? query_ids[heads[3 * head + 2] * queries + number] : 0;
  }

  AD_INLINE bool sees(i64 i) const { return i >= from && i < visible && (!ids || ids[i] == id); }

  AD_INLINE Quad scores(const A* products, i64 i) const {
    Quad x = load(products, i, visible), added = {};
    if (mask && mask_by_key) added = load(mask, i, visible);
    else if (mask) EACH_LANE added[lane] = A(*mask);
    EACH_LANE {
      const bool is_lost = swamps(added[lane]) && x[lane] - x[lane] == 0;  // a NaN or an infinity is not
      x[lane] = !sees(i + lane) ? minus_infinity() : is_lost ? added[lane] : x[lane] * scale + added[lane];
    }
    return x;
  }
};

// A query that sees nothing gets zeros.
KERNEL attention_softmax(T* weights, A* tops, A* totals, const A* products, const T* masks, const i64* query_ids,
                         const i64* key_ids, const u64* heads, i64 queries, i64 keys, i64 mask_stride, bool mask_by_key,
                         A scale, i64 low, i64 high, i64 all_keys, u64 key, u64 skip, u32 threshold, A boost, i64 begin,
                         i64 band, i64 first, i64 width) {
  const Query query(masks, query_ids, key_ids, heads, queries, keys, mask_stride, mask_by_key, scale, low, high, begin, band, first, width);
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
  if (threadIdx.x == 0) tops[query.head * queries + query.number] = dead ? minus_infinity() : top, totals[query.head * queries + query.number] = total;

  const Dropout<A> dropout = {key, threshold, boost};
  const u64 counter = heads[3 * query.head + 1] + skip + query.number * all_keys + first;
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
                              const A* tops, const A* totals, const A* products, const T* masks, const i64* query_ids,
                              const i64* key_ids, const u64* heads, i64 queries, i64 keys, i64 mask_stride,
                              bool mask_by_key, A scale, i64 low, i64 high, i64 all_keys, u64 key, u64 skip,
                              u32 threshold, A boost, i64 begin, i64 band, i64 first, i64 width) {
  const Query query(masks, query_ids, key_ids, heads, queries, keys, mask_stride, mask_by_key, scale, low, high, begin, band, first, width);
  const i64 row = blockIdx.x * width, position = query.head * queries + query.number;
  A along = 0;
  EACH_QUAD(i, value_width) {
    const Quad g = load(upstream + position * value_width, i, value_width);
    const Quad y = load(out + position * value_width, i, value_width);
    EACH_LANE along += g[lane] * y[lane];
  }
  along = block_sum(along);

  const Dropout<A> dropout = {key, threshold, boost};
  const u64 counter = heads[3 * query.head + 1] + skip + query.number * all_keys + first;
  const A top = tops[position] == minus_infinity() ? 0 : tops[position], inverse = 1 / totals[position];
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
