// Applies an activation, or its derivative, to one vector's values in place. Every thread takes the
// same branch, once for the whole vector.
#pragma once

#include "gpu/vendor.cuh"

namespace bn::gpu {

// These two return the activation's bits: bit v says whether value v passed.

// For a ReLU or no activation. No value is at or below NaN, so the latter needs no branch.
template <class T, class R, int N>
BN_DEVICE unsigned rectify(const Job& job, R (&z)[N]) {
  const R threshold = job.activation ? Rounding<T>::kToZero : __builtin_nanf("");
  unsigned bits = 0;
  BN_UNROLL
  for (int v = 0; v < N; ++v) {
    const bool stopped = z[v] <= threshold;
    z[v] = stopped ? 0 : z[v];
    bits |= stopped ? 0 : 1 << v;
  }
  return bits;
}

template <class T, class R, int N>
BN_DEVICE unsigned activate(const Job& job, R (&z)[N]) {
  unsigned bits = 0;
  if (job.activation >= Smooth::kFirst) {
    Smooth::with(job.activation, [&](auto f) BN_LAMBDA {
      BN_UNROLL
      for (int v = 0; v < N; ++v) z[v] = f.value(z[v]);
    });
  } else if (job.activation) {
    PiecewiseLinear::with(job.activation, [&](auto f) BN_LAMBDA {
      BN_UNROLL
      for (int v = 0; v < N; ++v) {
        const bool stopped = f.template stops<T>(z[v]);
        z[v] = stopped ? f.stopped_value(z[v], negative_slope_of<R>(job)) : z[v];
        bits |= stopped ? 0 : 1 << v;
      }
    });
  }
  return bits;
}

// `before(v)` is the forward's value before the activation.
template <class T, class R, int N, class Before>
BN_DEVICE void through_smooth(const Job& job, R (&g)[N], Before before) {
  Smooth::with(job.activation, [&](auto f) BN_LAMBDA {
    BN_UNROLL
    for (int v = 0; v < N; ++v) g[v] = f.template gradient<sizeof(T) == 2>(before(v), g[v]);
  });
}

// With no activation the bits are all ones, so any functor will do.
template <class R, int N>
BN_DEVICE void through_bits(const Job& job, R (&g)[N], unsigned bits) {
  PiecewiseLinear::with(job.activation, [&](auto f) BN_LAMBDA {
    BN_UNROLL
    for (int v = 0; v < N; ++v) {
      g[v] = bits >> v & 1 ? g[v] : f.stopped_gradient(g[v], negative_slope_of<R>(job));
    }
  });
}

}  // namespace bn::gpu
