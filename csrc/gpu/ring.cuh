// Each thread streams its vectors through a ring of its own in shared memory, so the ring needs no
// barrier. The last steps of the summing pass are still there for the writing pass; earlier ones
// are read again, newest first, while they may be in L2. A freed place is refilled at once, across
// passes and tiles, so that memory stays busy while the thread computes.
#pragma once

#include "gpu/walks.cuh"

namespace bn::gpu {

template <class W, bool Backward, bool Fused>
class Ring {
 public:
  using Vector = typename W::Vector;
  using Index = typename Vector::Index;
  static constexpr int kUnroll = unroll_of(W::kWalk, Vector::kSize == 1, Fused);

  BN_DEVICE Ring(const Params& p, const W& walk, void* shared, int first_tile)
      : p_(p), walk_(walk), tile_(first_tile), load_(first_load()) {
    places_ = static_cast<Vector*>(shared) + threadIdx.x / kLanes * size() + threadIdx.x % kLanes;
    if (!p.sums && !p.writes) return;
    BN_NO_UNROLL
    for (int i = 0; i < p.depth; ++i) refill();
  }

  // The step that the writing pass handles in its turn i.
  BN_DEVICE int step_written(int i) const { return i < p_.kept ? reread() + i : p_.steps - 1 - i; }
  BN_DEVICE int reread() const { return p_.steps - p_.kept; }

  BN_DEVICE int oldest() const { return tail_; }
  BN_DEVICE int after(int place) const {
    place += kUnroll * inputs() * kLanes;
    return place == size() ? 0 : place;
  }
  BN_DEVICE Vector& at(int place, int u, int input) const {
    return places_[place + (input * kUnroll + u) * kLanes];
  }

  // Returns once the oldest step in flight has landed. The instruction takes a constant.
  BN_DEVICE void wait() {
    if constexpr (kAsync) {
      --pending_;
      if (pending_ >= 6) {
        wait_for_copies<6>();
      } else if (pending_ >= 3) {
        wait_for_copies<3>();
      } else if (pending_ == 2) {
        wait_for_copies<2>();
      } else if (pending_ == 1) {
        wait_for_copies<1>();
      } else {
        wait_for_copies<0>();
      }
    }
  }

  BN_DEVICE void release() { tail_ = after(tail_), --used_; }

  // Starts fetching one more step, if there is one and a place for it.
  BN_DEVICE void refill() {
    if (used_ == p_.ring || tile_ >= p_.tiles) return;
    const bool again = load_ >= p_.steps;
    const int end = p_.writes ? p_.steps + reread() : p_.steps;
    // In eval grad_input does not depend on x, and only the writing pass needs a residual.
    const bool wanted[2] = {!(Backward && again && p_.job.mode == Mode::kFixed),
                            Backward || (inputs() == 2 && load_ >= reread())};
    fetch(again ? end - 1 - load_ : load_, wanted);
    head_ = after(head_), ++used_;
    if (++load_ == end) load_ = first_load(), tile_ += p_.teams;
  }

 private:
  static constexpr bool kAsync = kAsyncCopies && sizeof(Vector) == 16;
  static constexpr int kMostInputs = Backward || Fused ? 2 : 1;

  BN_DEVICE int inputs() const { return Fused && !Backward ? p_.inputs : kMostInputs; }
  BN_DEVICE int size() const { return p_.ring * kUnroll * inputs() * kLanes; }
  BN_DEVICE int first_load() const { return p_.sums ? 0 : p_.steps; }
  static BN_DEVICE const Vector* source(const Params& p, int input, Index at) {
    return static_cast<const Vector*>(input ? p.job.other : p.job.x) + at;
  }

  // Without asynchronous copies, all of a step's loads are issued before the first is stored.
  BN_DEVICE void fetch(int step, const bool* wanted) {
    [[maybe_unused]] typename Vector::Bits staged[kUnroll][kMostInputs] = {};
    bool cut[kUnroll];
    BN_UNROLL
    for (int u = 0; u < kUnroll; ++u) {
      const Slot<Index> slot = walk_.slot(tile_, Index(step) * kUnroll + u);
      cut[u] = W::kWalk == Walk::kRagged && slot.valid && slot.at == Index(p_.vectors);
      BN_UNROLL
      for (int input = 0; input < kMostInputs; ++input) {
        if (!slot.valid || cut[u] || !wanted[input]) continue;
        if constexpr (kAsync) {
          start_copy(&at(head_, u, input), source(p_, input, slot.at));
        } else {
          staged[u][input] = source(p_, input, slot.at)->bits;
        }
      }
    }
    if constexpr (kAsync) commit_copies(), ++pending_;
    BN_UNROLL
    for (int u = 0; u < kUnroll; ++u) {
      BN_UNROLL
      for (int input = 0; input < kMostInputs; ++input) {
        if (!wanted[input]) continue;
        if constexpr (!kAsync) at(head_, u, input).bits = staged[u][input];
        if (cut[u]) fetch_leftover(at(head_, u, input), input);
      }
    }
  }

  // The tensor ends inside its last vector, so that one is read byte by byte.
  BN_DEVICE void fetch_leftover(Vector& to, int input) const {
    const Params& p = reloaded(p_);
    const auto* from = reinterpret_cast<const unsigned char*>(source(p, input, Index(p.vectors)));
    BN_NO_UNROLL
    for (int i = 0; i < p.leftover * int(sizeof(typename Vector::Element)); ++i) {
      reinterpret_cast<unsigned char*>(&to)[i] = from[i];
    }
  }

  const Params& p_;
  const W& walk_;
  Vector* places_;
  int tile_, load_;  // the next step to fetch; loads from `steps` on are the writing pass's
  int head_ = 0, tail_ = 0, used_ = 0, pending_ = 0;
};

}  // namespace bn::gpu
