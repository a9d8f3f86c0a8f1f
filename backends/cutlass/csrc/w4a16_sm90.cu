// int4, nvfp4 and mxfp4 weights, times bf16 rows. Weights and scales are read as they are stored.

#include "sm90/matrix_vector.cuh"
#include "sm90/nibbles.cuh"

namespace moe {

template <class Decoder>
struct DecodedNibbles {
  using Inputs = ReorderedInputs;
  using Staging = NoStaging;
  using Stored = typename Decoder::Stored;
  static constexpr int kStep = kGroup, kStepBytes = kNibbleStepBytes, kMostStages = 8, kLoaderRegisters = 56;

  // Of each weight row, the two aligned words that hold its scales of a step. The gaps spread rows over the banks.
  struct Scales {
    uint32_t windows[2 * kHalf + 2 * kHalf / 16][2];

    static CUTE_DEVICE int place(int row) { return row + row / 32 * 2; }
  };

  // Two threads copy a row's window, and each thread has two rows in each half.
  class ScaleLoader {
   public:
    CUTE_DEVICE ScaleLoader(const Work& work, const Tile& tile) {
      const Gemm& gemm = work.gemms[tile.is_down];
      const Matrices& like = work.layer.matrices[tile.matrix(0)];
      row_bytes_ = scale_byte<Decoder>(like, gemm.width - 1) + sizeof(Stored);
      shift_ = like.scale_shift, far_row_ = 64 * like.scale_output_bytes;
      for (int half : {0, 1}) {
        const Matrices& of = work.layer.matrices[tile.matrix(half)];
        const int output = tile.first_output(half) + threadIdx.x / 2;
        rows_[half] = of.scales + tile.expert * of.scale_expert_bytes + output * of.scale_output_bytes;
        rows_left_[half] = gemm.outputs - output;
      }
    }

    // What lies past an edge becomes zeros.
    CUTE_DEVICE void copy(const Work&, const Tile&, int step, Scales& scales) const {
      const int first = (step * kStep >> shift_) * sizeof(Stored), word = threadIdx.x % 2;
      for (int half : {0, 1}) {
        const int start = first + 4 * word - int((uintptr_t(rows_[half]) + first) % 4);
        const int size = max(0, min(row_bytes_ - start, 4));
        for (int far : {0, 1}) {
          uint32_t* to = scales.windows[Scales::place(threadIdx.x / 2) + Scales::place(half * kHalf + 64 * far)];
          copy_async<uint32_t>(rows_[half] + start + far * far_row_, to + word, 64 * far < rows_left_[half] ? size : 0);
        }
      }
    }

   private:
    const uint8_t* rows_[2];
    int rows_left_[2], row_bytes_, shift_, far_row_;
  };

  // Always swapped: only wgmma's left operand can come from registers.
  template <class Function>
  static CUTE_DEVICE void with_sums(int rows, Function work) {
    with_swapped_sums<16, 32, 64, 96, 128>(rows, work);
  }

  class Multiplier {
   public:
    CUTE_DEVICE Multiplier(const Work& work, const Tile& tile, int warpgroup)
        : rows_(tile.is_down ? WeightRows::of_down(warpgroup) : of_gate_up(warpgroup)),
          shift_(work.layer.matrices[tile.matrix(0)].scale_shift) {
      for (int block : {0, 1}) {
        const Matrices& of = work.layer.matrices[tile.matrix(block)];
        gains_[block] = gain_of<Decoder>(of, tile.expert);
        for (int which : {0, 1}) {  // experts and halves are whole words apart
          const int address = uintptr_t(of.scales) + rows_(block, which) * of.scale_output_bytes;
          misalignments_ |= (address & 3) << 8 * (2 * block + which);
        }
      }
    }

    template <class Sums>
    CUTE_DEVICE void add(const Ring<DecodedNibbles>& ring, int step, Sums& sums) const {
      const int first = (step * kStep >> shift_) * sizeof(Stored), own = (threadIdx.x % 4 * 32 >> shift_) * sizeof(Stored);
      const uint32_t offsets = ((misalignments_ + first % 4 * 0x01010101) & 0x03030303) + own * 0x01010101;
      uint32_t words[2][2][4];
      auto load = [&](int block, int which) {
        rows_.load(ring.weights(), block, which, words[block][which]);
        auto* window = reinterpret_cast<const uint8_t*>(ring.scales().windows[Scales::place(rows_(block, which))]);
        return Decoder(*reinterpret_cast<const Stored*>(window + (offsets >> 8 * (2 * block + which) & 0xFF)));
      };
      const Decoder decoders[2][2] = {{load(0, 0), load(0, 1)}, {load(1, 0), load(1, 1)}};

      // The tensor cores multiply each word's weights while the next word is decoded.
      const Operand<2> right(ring.inputs());
      uint32_t left[4][2][2][4];
      pin(sums.values);
      CUTE_UNROLL
      for (int word = 0; word < 4; ++word) {
        CUTE_UNROLL
        for (int i = 0; i < 16; ++i) {
          const int block = i / 8, pair = i / 2 % 4, which = i % 2;
          left[word][pair / 2][block][i % 4] = decoders[block][which](words[block][which], word, pair);
        }
        pin(left[word]);
        cute::warpgroup_arrive();
        CUTE_UNROLL
        for (int i = 0; i < 4; ++i) {
          Wgmma<Bf16, Sums::kWidth>::start(left[word][i / 2][i % 2], right[2 * word + i / 2], sums.values[i % 2]);
        }
      }
      cute::warpgroup_commit_batch();
      await(sums.values);
    }

    template <class Sums>
    CUTE_DEVICE void finish(const Scales&, Sums& sums) const {
      CUTE_UNROLL
      for (int i = 0; i < Sums::kValues; ++i) sums.values[0][i] *= gains_[0], sums.values[1][i] *= gains_[1];
    }

    template <class Sums>
    CUTE_DEVICE int weight_row(const Sums&, int block, int i) const {
      return rows_(block, i / 2 % 2);
    }

    // Eight lanes fill a sector. Past the edge, a row holds activate(0) = 0.
    template <class Sums>
    CUTE_DEVICE void store_activated(const Gemm& gemm, const Tile& tile, Sums& sums, Staging&) const {
      uint16_t* out = static_cast<uint16_t*>(gemm.out) + int64_t(tile.first_row) * gemm.out_width +
                      tile.column * kHalf + 2 * own_pair(sums.warpgroup);
      for_each_row(tile, sums, [&](int row, int i) {
        *reinterpret_cast<uint32_t*>(out + row * gemm.out_width) =
            pack(Number::bf16, sums.values[0][i], sums.values[0][i + 2]);
      });
    }

    template <class Sums>
    CUTE_DEVICE void store_down(const Work& work, const Tile& tile, Sums& sums, Staging&) const {
      store_fours<Number::bf16>(work.gemms[1], tile, sums);
    }

   private:
    // A thread computes one pair of the down projection's reordered inputs.
    static CUTE_DEVICE int own_pair(int warpgroup) {
      const int quad = threadIdx.x % kWarpgroup / 4;
      return 32 * warpgroup + quad / 8 * 8 + quad % 2 * 4 + quad % 8 / 2;
    }

    static CUTE_DEVICE WeightRows of_gate_up(int warpgroup) {
      return {Inputs::source(own_pair(warpgroup), 0), kHalf, Inputs::source(0, 1)};
    }

    WeightRows rows_;
    int shift_;
    uint32_t misalignments_ = 0;  // of the four rows' scales, a byte each
    float gains_[2];
  };
};

template <class Decoder>
void run_decoded(const Layer& layer, const Call& call, Arena& arena, Launcher* launch) {
  if (call.schedule.matrix_vector) return run_as<VectorCall<Decoder>>(layer, call, arena, launch);
  run_as<GroupedCall<DecodedNibbles<Decoder>>>(layer, call, arena, launch);
}

void dispatch(const Layer& layer, const Call& call, Arena& arena, Launcher* launch) {
  const Number scales = layer.matrices[0].scale_type;
  if (scales == Number::e4m3) return run_decoded<Nvfp4Decoder>(layer, call, arena, launch);
  if (scales == Number::e8m0) return run_decoded<Mxfp4Decoder>(layer, call, arena, launch);
  run_decoded<Int4Decoder>(layer, call, arena, launch);
}

}  // namespace moe
