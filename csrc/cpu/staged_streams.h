// Streams with a smooth activation. They take rows in short stretches: stage a stretch, activate it
// all at once, and then sum or write it.
#pragma once

#include "cpu/streams.h"

namespace bn::cpu::BN_ISA {

// `block` has kRows rows of one width. `at` is a column within them.
template <class T, bool Backward>
class StagedStreams : public Streams<T, Backward, Plain> {
  using Base = Streams<T, Backward, Plain>;
  using Base::x_, Base::other_, Base::out_;

 public:
  using R = Real<T>;
  using V = Vector<R>;
  static constexpr bool kStages = true, kNeedsRamps = Backward;

  BN_INLINE explicit StagedStreams(const Job& job) : Base(job), activation_(job.activation) {}

  // For a backward. `add(at, sums)` takes the sums of one vector of columns.
  template <class Block, class CentreAt, class RampAt, class Add>
  BN_INLINE void sum_block(const Block& block, int64_t ahead, Staged<R>& staged, CentreAt centre_at,
                           RampAt ramp_at, Add add) const {
    for_stretches(block, [&](int64_t first, int count) BN_LAMBDA {
      stage(block, first, count, ahead, false, staged, centre_at, ramp_at);
      const auto visit = [&](auto span) BN_LAMBDA {
        Sums<V, true> sums;
        const V centre = centre_at(span.at);
        BN_UNROLL
        for (int r = 0; r < Block::kRows; ++r) {
          const V d = span.unseen(span.read(x_ + block.row(r).element) - centre);
          const V g = span.unseen(staged.z[r * count + span.word - first]);
          r ? sums.include(d, g) : void(sums = {{d, g * d, g}});
        }
        add(span.at, sums);
      };
      for_each_vector<R>(block.width, visit, first, first + count);
    });
  }

  // A forward has no `shift_at`.
  template <class LineAt, class ShiftAt>
  BN_INLINE void write_block(const Block<1>& block, int64_t ahead, bool bypass, Staged<R>& staged,
                             LineAt line_at, ShiftAt shift_at) const {
    const auto centre_at = [&](int64_t at) BN_LAMBDA { return line_at(at).centre; };
    const auto ramp_at = [&](int64_t at) BN_LAMBDA {
      const Line<V> line = line_at(at);
      return Backward ? Ramp<V>{line.gain, shift_at(at)} : Ramp<V>{line.slope, line.offset};
    };
    for_stretches(block, [&](int64_t first, int count) BN_LAMBDA {
      stage(block, first, count, ahead, !bypass, staged, centre_at, ramp_at);
      const int64_t row = block.first.element;
      const auto visit = [&](auto span) BN_LAMBDA {
        V result = staged.z[span.word - first];
        if constexpr (Backward) {
          const Line<V> line = line_at(span.at);
          result = this->fixed_ ? line.gain * result
                                : line.backward(span.read(x_ + row) - line.centre, result);
        }
        span.write(out_ + row, result);
      };
      if constexpr (Base::kCanBypass) {
        if (bypass) {
          for (int64_t i = first; i < first + count; ++i) visit(PastCache{{i * kLanes<R>, i}});
          return;
        }
      }
      for_each_vector<R>(block.width, visit, first, first + count);
    });
  }

 private:
  template <class Block, class Visit>
  static BN_INLINE void for_stretches(const Block& block, Visit visit) {
    constexpr int64_t kMost = Staged<R>::kVectors / Block::kRows;
    const int64_t vectors = ceil_div(block.width, kLanes<R>);
    for (int64_t i = 0; i < vectors; i += kMost) visit(i, int(lesser(kMost, vectors - i)));
  }

  // Leaves the results for vectors [first, first + count) in staged.z, one row after another.
  template <class Block, class CentreAt, class RampAt>
  BN_INLINE void stage(const Block& block, int64_t first, int count, int64_t ahead, bool writing,
                       Staged<R>& staged, CentreAt centre_at, RampAt ramp_at) const {
    const auto visit = [&](auto span) BN_LAMBDA {
      const V centre = centre_at(span.at);
      const Ramp<V> ramp = ramp_at(span.at);
      BN_UNROLL
      for (int r = 0; r < Block::kRows; ++r) {
        const int64_t row = block.row(r).element, i = r * count + span.word - first;
        this->prefetch(row + span.at + ahead, writing);
        V z = ramp.at(span.read(x_ + row) - centre);
        if (Backward) staged.g[i] = span.read(other_ + row);
        if (!Backward && other_) z += span.read(other_ + row);
        staged.z[i] = z;
      }
    };
    for_each_vector<R>(block.width, visit, first, first + count);
    (Backward ? to_gradients<R> : to_values<R>)(activation_, staged, count * Block::kRows);
  }

  int activation_;
};

}  // namespace bn::cpu::BN_ISA
