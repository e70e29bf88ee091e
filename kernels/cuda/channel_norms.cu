// Batch, instance and group norms. autodist/ops/nn/channel_norms.py explains the operands.
// A null weight, bias, centre or pulls is left out.
#include "device.cuh"

// An array of (batch, units, length), in which each unit is summed by `parts` blocks.
struct Units {
  i64 batch, units, length;
  u32 parts;

  AD_INLINE i64 unit() const { return blockIdx.x / parts; }

  // Calls `take(row, i)` for this thread's quads, each from element `i` of the row at offset `row`.
  template <class Take>
  AD_INLINE void each_quad(Take take) const {
    const i64 across = (length + 3) / 4, quads = batch * across, part = blockIdx.x % parts;
    const i64 first = quads * part / parts + threadIdx.x, end = quads * (part + 1) / parts;
    const i64 rows_on = blockDim.x / across, quads_on = blockDim.x % across;
    i64 sample = first / across, quad = first % across;
    for (i64 at = first; at < end; at += blockDim.x) {
      take((sample * units + unit()) * length, 4 * quad);
      sample += rows_on, quad += quads_on;
      if (quad >= across) quad -= across, ++sample;
    }
  }
};

// Of `count` elements: their sum, and the sum of their squares about their own mean.
struct Spread {
  A count, sum, squares;
  AD_INLINE A about(A centre) const {
    const A distance = count ? sum / count - centre : 0;
    return squares + count * distance * distance;
  }
};

AD_INLINE Spread block_spread(Spread own) {
  const A count = block_sum(own.count), sum = block_sum(own.sum);
  return {count, sum, block_sum(own.about(sum / count))};
}

// One pass over `in`. A thread sums about its first element, so a large mean cancels no digits.
// `parts` is at most the number of threads, and `count` takes in the other ranks' elements too.
KERNEL channel_moments(A* means, A* squares, const T* in, const A* centres, A* partial, u32* tickets, i64 batch,
                       i64 groups, i64 length, u32 parts, A count) {
  const Units units = {batch, groups, length, parts};
  const i64 group = units.unit();
  Spread own = {};
  A origin = 0, drift = 0;
  units.each_quad([&](i64 row, i64 i) {
    const Quad x = load(in + row, i, length);
    if (!own.count) origin = x[0];
    EACH_LANE if (i + lane < length) {
      const A step = x[lane] - origin;
      own.count += 1, own.sum += x[lane], drift += step, own.squares += step * step;
    }
  });
  if (own.count) own.squares = larger(own.squares - drift * (drift / own.count), 0);
  Spread all = block_spread(own);
  if (parts > 1) {
    volatile A* const shared = partial + 3 * group * parts;  // past this multiprocessor's cache
    u32 at = 3 * (blockIdx.x % parts);
    if (threadIdx.x == 0) shared[at] = all.count, shared[at + 1] = all.sum, shared[at + 2] = all.squares;
    if (!ends_last(tickets + group, parts)) return;
    at = 3 * threadIdx.x;
    all = block_spread(threadIdx.x < parts ? Spread{shared[at], shared[at + 1], shared[at + 2]} : Spread{});
  }
  if (threadIdx.x) return;
  means[group] = all.sum / count;
  squares[group] = (centres ? all.about(centres[group]) : all.squares) / count;
}

// An array of planes, each of `length` elements and one channel. Runs of `members` planes have one
// of the `groups` statistics. There are under 2^32 elements, since division in 64 bits is slow.
struct Planes {
  u32 count, length, channels, members, groups;
};

// What a plane's elements have in common.
struct Plane {
  u32 channel, group;
  A mean, scale, weight;
  AD_INLINE Plane(const Planes& planes, u32 plane, const A* weights, const A* means, const A* variances, A eps)
      : channel(plane % planes.channels), group(plane / planes.members % planes.groups), mean(means[group]),
        scale(1 / root(variances[group] + eps)), weight(weights ? weights[channel] : 1) {}
  AD_INLINE A unit(A x) const { return (x - mean) * scale; }
};

// In a kernel that gives each quad of each plane a thread.
struct Place {
  u32 plane, i;
  i64 start;
  AD_INLINE explicit Place(const Planes& planes) {
    const u32 across = (planes.length + 3) / 4, number = thread_number();
    plane = number / across, i = 4 * (number % across), start = i64(plane) * planes.length;
  }
};

KERNEL channel_norm(T* out, const T* in, const A* weights, const A* biases, const A* means, const A* variances, A eps,
                    Planes planes) {
  const Place at(planes);
  if (at.plane >= planes.count) return;
  Quad x = load(in + at.start, at.i, planes.length);
  const Plane plane(planes, at.plane, weights, means, variances, eps);
  const A bias = biases ? biases[plane.channel] : 0;
  EACH_LANE x[lane] = plane.unit(x[lane]) * plane.weight + bias;
  store(out + at.start, at.i, planes.length, x);
}

// Each block leaves two sums in `partial`: of the upstream gradient, and of that times the
// normalised input. A unit is a channel of `batch` samples.
KERNEL channel_products(A* partial, const T* upstream, const T* in, const A* means, const A* variances, A eps,
                        Planes planes, i64 batch, u32 parts) {
  const Units units = {batch, planes.count / batch, planes.length, parts};
  const Plane plane(planes, units.unit(), nullptr, means, variances, eps);
  A shift = 0, tilt = 0;
  units.each_quad([&](i64 row, i64 i) {
    const Quad g = load(upstream + row, i, planes.length), x = load(in + row, i, planes.length);
    EACH_LANE if (i + lane < planes.length) shift += g[lane], tilt += g[lane] * plane.unit(x[lane]);
  });
  shift = block_sum(shift), tilt = block_sum(tilt);
  if (threadIdx.x == 0) partial[2LL * blockIdx.x] = shift, partial[2LL * blockIdx.x + 1] = tilt;
}

// Adds those up. There is a block for each channel, and then one for each statistic.
KERNEL channel_totals(A* weight_grad, A* bias_grad, A* pulls, const A* partial, const A* weights, Planes planes,
                      i64 batch, u32 parts, A count) {
  const bool of_channel = blockIdx.x < planes.channels;
  const i64 group = i64(blockIdx.x) - planes.channels;
  const i64 units = of_channel ? planes.count / batch / planes.channels : planes.members;
  A shift = 0, tilt = 0;
  for (i64 term = threadIdx.x; term < units * parts; term += blockDim.x) {
    const i64 unit = of_channel ? term / parts * planes.channels + blockIdx.x : group * units + term / parts;
    const A weight = weights && !of_channel ? weights[unit % planes.channels] : 1;
    const A* const pair = partial + 2 * (unit * parts + term % parts);
    shift += weight * pair[0], tilt += weight * pair[1];
  }
  shift = block_sum(shift), tilt = block_sum(tilt);
  if (threadIdx.x) return;
  if (of_channel) bias_grad[blockIdx.x] = shift, weight_grad[blockIdx.x] = tilt;
  else pulls[group] = shift / count, pulls[planes.groups + group] = tilt / count;
}

KERNEL channel_norm_grad(T* out, const T* upstream, const T* in, const A* weights, const A* means, const A* variances,
                         const A* pulls, A eps, Planes planes) {
  const Place at(planes);
  if (at.plane >= planes.count) return;
  Quad g = load(upstream + at.start, at.i, planes.length);
  const Plane plane(planes, at.plane, weights, means, variances, eps);
  EACH_LANE g[lane] *= plane.weight;
  if (pulls) {
    const Quad x = load(in + at.start, at.i, planes.length);
    EACH_LANE g[lane] = g[lane] - pulls[plane.group] - plane.unit(x[lane]) * pulls[planes.groups + plane.group];
  }
  EACH_LANE g[lane] *= plane.scale;
  store(out + at.start, at.i, planes.length, g);
}
