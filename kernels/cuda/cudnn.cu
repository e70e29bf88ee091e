// What goes before and after cuDNN's attention, which keeps one log-sum-exp for each query.
//
// That cannot describe a query that sees no key, nor one whose every score is lost in a mask as low
// as the dtype's minimum. So cuDNN gets finite biases in place of such masks. They are powers of
// two, which it scales exactly, and they swamp any score. Its log-sum-exp then tells which it met.
#include "device.cuh"

AD_INLINE A hidden() { return A(-0x1p110f); }
AD_INLINE A swamped() { return A(-0x1p60f); }
AD_INLINE i64 padded(i64 keys) { return (keys + 7) / 8 * 8; }

// The lengths of the queries' dims and of the mask's, which broadcasts to them.
struct Rows {
  i64 samples, heads, queries, mask_samples, mask_heads, mask_queries, keys;

  AD_INLINE bool has(i64 row) const { return row < samples * heads * queries; }
  AD_INLINE i64 sample(i64 row) const { return row / queries / heads; }
  AD_INLINE i64 head(i64 row) const { return row / queries % heads; }
  AD_INLINE i64 of_mask(i64 row) const {
    return (sample(row) % mask_samples * mask_heads + head(row) % mask_heads) * mask_queries + row % mask_queries;
  }
};

// A block takes a row. Its highest mask that swamps becomes `swamped()`, and each lower one twice the
// last, so that they keep their order whichever keys a query sees. Past 49 they are no longer told apart.
KERNEL attention_bias(A* bias, const T* mask, i64 keys) {
  mask += blockIdx.x * keys, bias += blockIdx.x * padded(keys);
  A next = minus_infinity();
  EACH_QUAD(i, padded(keys)) {
    Quad x = load(mask, i, keys);
    EACH_LANE {
      if (swamps(x[lane])) next = larger(next, x[lane]), x[lane] = hidden();
    }
    store(bias, i, padded(keys), x);
  }
  for (A level = swamped(); level > hidden() / 2; level *= 2) {
    const A highest = block_max(next);
    if (highest == minus_infinity()) return;
    next = minus_infinity();
    EACH_QUAD(i, keys) {
      const Quad x = load(mask, i, keys);
      EACH_LANE {
        if (x[lane] <= highest && x[lane] != minus_infinity()) bias[i + lane] = level;
        if (x[lane] < highest) next = larger(next, x[lane]);
      }
    }
  }
}

// After forward: turns `tops` from log-sum-exps into a block's statistics. A thread takes a query.
// Query q sees key k if k - q is from `low` to `high`. `out` is dense, with these two strides.
KERNEL attention_statistics(T* out, A* tops, A* totals, const T* mask, Rows rows, i64 width, i64 out_by_head,
                            i64 out_by_query, i64 low, i64 high) {
  const i64 row = thread_number(), query = row % rows.queries;
  if (!rows.has(row)) return;
  A total = 1;
  if (tops[row] < hidden() / 2) {
    tops[row] = minus_infinity();
    out += rows.sample(row) * rows.heads * rows.queries * width + rows.head(row) * out_by_head + query * out_by_query;
    for (i64 i = 0; i < width; ++i) out[i] = T(A(0));
  } else if (tops[row] < swamped() / 2) {
    A top = minus_infinity();
    mask += rows.of_mask(row) * rows.keys;
    for (i64 key = query + low < 0 ? 0 : query + low; key < rows.keys && key <= query + high; ++key) {
      const A x = A(mask[key]);
      total = x > top ? 1 : total + (x == top), top = larger(top, x);
    }
    tops[row] = top;
  }
  totals[row] = total;
}

// Before backward: the log-sum-exps. With a mask, also what to scale each query's upstream gradient
// by, since cuDNN takes each weight of a swamped query for 1. Such a query's highest mask may lie in
// another block, and then it weighs no key of this one.
KERNEL attention_log_sums(A* sums, A* factors, const A* tops, const A* totals, const T* mask, const A* bias, Rows rows) {
  const i64 row = thread_number();
  if (!rows.has(row)) return;
  const A top = tops[row];
  const bool sees_nothing = top == minus_infinity(), is_swamped = mask && swamps(top);
  A sum = sees_nothing || is_swamped ? -swamped() : top + logarithm(totals[row]);
  if (is_swamped && !sees_nothing) {
    mask += rows.of_mask(row) * rows.keys, bias += rows.of_mask(row) * padded(rows.keys);
    i64 key = 0;
    while (key < rows.keys && A(mask[key]) != top) ++key;
    if (key < rows.keys) sum = bias[key];
  }
  sums[row] = sum;
  if (mask) factors[row] = is_swamped ? 1 / totals[row] : 1;
}
