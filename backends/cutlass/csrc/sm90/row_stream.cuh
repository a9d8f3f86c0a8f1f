// Products of pairs of weight rows with one row of inputs. A quad of threads keeps one piece of the inputs in registers,
// and takes that piece of pair after pair. Each thread copies its own weights ahead, so none waits for another.
#pragma once

#include <cute/arch/mma_sm80.hpp>
#include <type_traits>

#include "copy.cuh"
#include "decode.cuh"

namespace moe {

constexpr int kStreamWarps = 16, kStreamThreads = 32 * kStreamWarps, kMostPartialSums = 1024;

struct Pairs {
  int first, end;
};

// A block is `teams` teams, which take the pairs in turn. A team's warps lie side by side along a row.
struct Warps {
  int per_team, teams, passes;

  static Warps covering(int pieces) {
    const int warps = blocks(pieces, 8), passes = blocks(warps, kStreamWarps), per_team = blocks(warps, passes);
    return {per_team, kStreamWarps / per_team, passes};
  }

  CUTE_HOST_DEVICE int count() const { return per_team * teams; }
  dim3 threads() const { return dim3(32 * per_team, teams); }
  int most_pairs() const { return min(32 * count(), kMostPartialSums / per_team); }
};

__shared__ unsigned stamps[8];
CUTE_DEVICE void stamp(int n) {
  if (threadIdx.x + threadIdx.y == 0) { unsigned t; asm volatile("mov.u32 %0, %%globaltimer_lo;" : "=r"(t) :: "memory"); stamps[n] = t; }
}
CUTE_DEVICE void dump(const Call& call, int kernel) {
  stamp(7);
  if (threadIdx.x + threadIdx.y == 0 && call.static_hidden_scale) {
    unsigned sm; asm volatile("mov.u32 %0, %%smid;" : "=r"(sm));
    unsigned* to = (unsigned*)call.static_hidden_scale + (kernel * 264 + blockIdx.x) * 16;
    for (int i = 0; i < 8; ++i) to[i] = stamps[i];
    to[8] = sm + 1;
  }
}

template <class Decoder, int kPitch>
class RowStream {
  using Stored = typename Decoder::Stored;
  static constexpr int kChunkPairs = 4 * Decoder::kPairsPerWord, kChunkValues = 2 * kChunkPairs;  // in 16 bytes
  static constexpr int kChunks = kChunkValues == 32 ? 1 : 2, kPieceValues = 4 * kChunks * kChunkValues;
  static constexpr int kStages = kChunks == 1 ? 5 : 3;
  static constexpr int kScaleSharers = kChunks == 1 ? 1 : 4;  // one scale for a piece multiplies the quad's sum

  struct Shared {
    uint4 weights[kStages][2][kChunks][kStreamThreads];
    uint32_t scales[kStages][2][kStreamThreads / kScaleSharers];  // the aligned word that holds each
    float2 sums[kMostPartialSums];
  };

 public:
  static constexpr int kSharedBytes = sizeof(Shared);
  static_assert(2 * (kSharedBytes + 1024) <= 228 * 1024);

  static CUTE_HOST_DEVICE int pieces(int width) { return blocks(width, kPieceValues); }

  CUTE_DEVICE explicit RowStream(const Warps& warps)
      : warps_(warps), team_(threadIdx.y), place_(threadIdx.x / 32) {}

  CUTE_DEVICE unsigned piece(int pass) const { return (pass * warps_.per_team + place_) * 8 + threadIdx.x % 32 / 4; }

  // Pair p is row kPitch * p of `first`, and the row kPitch - 1 further on of `second`.
  // Past the edge of a row, a thread takes its last inputs, and zeros for weights.
  CUTE_DEVICE void aim(const Matrices& first, const Matrices& second, const uint16_t* row, int width, unsigned piece) {
    for (int chunk = kChunks - 1; chunk >= 0; --chunk) {
      const int own = piece * kPieceValues + (4 * chunk + threadIdx.x % 4) * kChunkValues;
      const unsigned column = min(own, width - kChunkValues);
      is_inside_[chunk] = own < width, inputs_at_[chunk] = row + column;
      if (chunk > 0) continue;
      in_word_ = scale_byte(first, column) & (4 - sizeof(Stored));
      for (int which : {0, 1}) {
        const Matrices& of = which ? second : first;
        const unsigned row = which * (kPitch - 1);
        data_[which] = advanced(of.data + column / kChunkValues * 16, row, of.row_bytes);
        scales_[which] = advanced(of.scales + scale_byte(of, column) / 4 * 4, row / Decoder::kRowsPerScale, of.scale_output_bytes);
        keep(data_[which], scales_[which]);
      }
    }
  }

  CUTE_DEVICE void load_inputs() {
    CUTE_UNROLL
    for (int i = 0; i < kChunks * kChunkPairs; i += 4) {
      const uint4 eight = reinterpret_cast<const uint4*>(inputs_at_[i / kChunkPairs])[i % kChunkPairs / 4];
      inputs_[i] = eight.x, inputs_[i + 1] = eight.y, inputs_[i + 2] = eight.z, inputs_[i + 3] = eight.w;
    }
  }

  // Starts the first copies. No expert gives zeros.
  CUTE_DEVICE void start(const Matrices& first, const Matrices& second, int expert, Pairs pairs) {
    is_live_ = expert >= 0;
    for (int which : {0, 1}) {
      const Matrices& of = which ? second : first;
      data_[which] += unsigned(max(expert, 0)) * of.expert_bytes;
      scales_[which] += unsigned(max(expert, 0)) * of.scale_expert_bytes;
      keep(data_[which], scales_[which]);
    }
    CUTE_NO_UNROLL
    for (int stage = 0, pair = pairs.first + team_; stage < kStages; ++stage, pair += warps_.teams) {
      if (pair < pairs.end) copy(first, second, kPitch * pair, stage);
      asm volatile("cp.async.commit_group;" ::: "memory");
    }
  }

  // Adds the products, times a gain for each row of a pair, to the block's sums.
  template <class Function>
  CUTE_DEVICE void multiply(const Matrices& first, const Matrices& second, Pairs pairs, int pass, float2 gains,
                            Function after_last_copy) {
    Decoder::reorder(inputs_);
    float2* kept = shared().sums + team_ * warps_.per_team + place_;
    CUTE_NO_UNROLL
    for (int pair = pairs.first + team_, stage = 0; pair < pairs.end; pair += warps_.teams, kept += warps_.count()) {
      asm volatile("cp.async.wait_group %0;" ::"n"(kStages - 1) : "memory");
      if (pair == pairs.first) stamp(4);
      uint32_t words[2][kChunks][4];
      auto load = [&](int which) {
        for (int chunk = 0; chunk < kChunks; ++chunk) {
          const uint4 four = shared().weights[stage][which][chunk][thread()];
          memcpy(words[which][chunk], &four, sizeof four);
        }
        return Decoder(*reinterpret_cast<const Stored*>(reinterpret_cast<uint8_t*>(&scale_word(stage, which)) + in_word_));
      };
      const Decoder upper = load(0), lower = load(1);

      asm volatile("" ::: "memory");  // the stage is read before it is refilled
      const int ahead = pair + kStages * warps_.teams;
      if (ahead < pairs.end) copy(first, second, kPitch * ahead, stage);
      if (ahead + warps_.teams >= pairs.end) after_last_copy();
      asm volatile("cp.async.commit_group;" ::: "memory");
      if (++stage == kStages) stage = 0;

      // Row q of the left operand and column q of the right one both lie in quad q, so its sums are on the diagonal.
      float products[4] = {};
      CUTE_UNROLL
      for (int i = 0; i < kChunks * kChunkPairs; i += 2) {
        auto decoded = [&](const Decoder& decoder, int which, int n) {
          return decoder(words[which][n / kChunkPairs], n / Decoder::kPairsPerWord % 4, n % Decoder::kPairsPerWord);
        };
        mma({decoded(upper, 0, i), decoded(lower, 1, i), decoded(upper, 0, i + 1), decoded(lower, 1, i + 1)},
            inputs_[i], inputs_[i + 1], products);
      }
      const bool is_odd = threadIdx.x / 4 % 2;
      float2 sums{upper.scaled(is_odd ? products[1] : products[0]) * gains.x,
                  lower.scaled(is_odd ? products[3] : products[2]) * gains.y};
      if (!is_live_) sums = {};
      for (int distance : {4, 9, 18}) {  // between the lanes of the diagonal
        sums.x += __shfl_xor_sync(kWholeWarp, sums.x, distance), sums.y += __shfl_xor_sync(kWholeWarp, sums.y, distance);
      }
      if (threadIdx.x % 32 == 0) *kept = pass == 0 ? sums : float2{kept->x + sums.x, kept->y + sums.y};
    }
  }

  static CUTE_DEVICE unsigned thread() { return threadIdx.y * blockDim.x + threadIdx.x; }

  // Of the block's n'th pair, for its n'th thread.
  CUTE_DEVICE float2 total() const {
    float2 total{};
    CUTE_UNROLL
    for (int place = 0; place < kStreamWarps; ++place) {
      const float2 part = place < warps_.per_team ? shared().sums[thread() * warps_.per_team + place] : float2{};
      total.x += part.x, total.y += part.y;
    }
    return total;
  }

 private:
  static CUTE_DEVICE Shared& shared() {
    extern __shared__ __align__(16) uint8_t streamed[];
    return *reinterpret_cast<Shared*>(streamed);
  }

  static CUTE_DEVICE uint32_t& scale_word(int stage, int which) {
    return shared().scales[stage][which][thread() / kScaleSharers];
  }

  CUTE_DEVICE void copy(const Matrices& first, const Matrices& second, unsigned row, int stage) const {
    const bool is_diagonal = threadIdx.x % 4 == threadIdx.x % 32 / 8;
    for (int which : {0, 1}) {
      const Matrices& of = which ? second : first;
      const uint8_t* data = advanced(data_[which], row, of.row_bytes);
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        copy_async<uint4>(data + 64 * chunk, &shared().weights[stage][which][chunk][thread()], is_live_ && is_inside_[chunk]);
      }
      const uint8_t* scale = advanced(scales_[which], row / Decoder::kRowsPerScale, of.scale_output_bytes);
      if (Decoder::kIsScaled && (kScaleSharers == 1 || is_diagonal)) {
        copy_async<uint32_t>(scale, &scale_word(stage, which),
                             is_live_ && (kScaleSharers > 1 || is_inside_[0]));
      }
    }
  }

  static CUTE_DEVICE void mma(const uint32_t (&left)[4], uint32_t low, uint32_t high, float (&sums)[4]) {
    using Instruction = std::conditional_t<Decoder::kType == Number::bf16, cute::SM80_16x8x16_F32BF16BF16F32_TN,
                                           cute::SM80_16x8x16_F32F16F16F32_TN>;
    Instruction::fma(sums[0], sums[1], sums[2], sums[3], left[0], left[1], left[2], left[3], low, high, sums[0], sums[1],
                     sums[2], sums[3]);
  }

  const Warps& warps_;
  const int team_, place_;
  const uint16_t* inputs_at_[kChunks];
  uint32_t inputs_[kChunks * kChunkPairs];
  const uint8_t *data_[2], *scales_[2];
  unsigned in_word_;
  bool is_inside_[kChunks], is_live_;
};

}  // namespace moe
