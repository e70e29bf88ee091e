// Softmax and log-softmax over the last dim. A block takes a row.
#include "device.cuh"

KERNEL softmax(T* out, const T* in, i64 width, bool logarithmic) {
  const T* x = in + blockIdx.x * width;
  const A top = row_top(x, width), total = row_exp_sum(x, width, top);
  const A shift = logarithm(total), scale = 1 / total;
  EACH_QUAD(i, width) {
    Quad y = load(x, i, width);
    EACH_LANE y[lane] = logarithmic ? (y[lane] - top) - shift : exponential(y[lane] - top) * scale;
    store(out + blockIdx.x * width, i, width, y);
  }
}

KERNEL softmax_grad(T* out, const T* result, const T* upstream, i64 width, bool logarithmic) {
  const i64 row = blockIdx.x * width;
  A total = 0;
  EACH_QUAD(i, width) {
    const Quad y = load(result + row, i, width), g = load(upstream + row, i, width);
    EACH_LANE total += logarithmic ? g[lane] : g[lane] * y[lane];
  }
  total = block_sum(total);
  EACH_QUAD(i, width) {
    Quad y = load(result + row, i, width), g = load(upstream + row, i, width);
    EACH_LANE g[lane] = logarithmic ? g[lane] - exponential(y[lane]) * total : y[lane] * (g[lane] - total);
    store(out + row, i, width, g);
  }
}
