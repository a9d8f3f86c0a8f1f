// int4, nvfp4 and mxfp4 weights, times bf16 rows. Weights and scales are read as they are stored.

#include "sm90/matrix_vector.cuh"
#include "sm90/nibbles.cuh"

namespace moe {

// A thread's weight rows: two in each block. Neighbouring quads read rows of opposite parity, and so different banks.
struct WeightRows {
  int first, block_stride, pair_stride;

  CUTE_DEVICE int operator()(int block, int which) const { return first + block * block_stride + which * pair_stride; }
};

template <class Decoder, int most_rows>
struct DecodedNibbles {
  using Inputs = ReorderedInputs;
  using Staging = NoStaging;
  using Stored = typename Decoder::Stored;
  static constexpr int kStep = kGroup, kStepBytes = kNibbleStepBytes, kMostRows = most_rows, kMostStages = 8;
  static constexpr int kLoaderRegisters = kMostRows == kShortRows ? 48 : 56;

  // Of each weight row, the two aligned words that hold its scales of a step. The gaps spread rows over the banks.
  struct Scales {
    uint32_t windows[2 * kHalf + 2 * kHalf / 16][2];

    static CUTE_DEVICE int place(unsigned row) { return row + row / 32 * 2; }
  };

  // Two threads copy a row's window, and each thread has two rows in each half.
  class ScaleLoader {
   public:
    CUTE_DEVICE ScaleLoader(const Work& work, const Tile& tile) {
      const Gemm& gemm = work.gemms[tile.is_down];
      const Matrices& like = work.layer.matrices[tile.matrix(0)];
      step_bytes_ = scale_byte(like, kStep), row_bytes_ = like.scale_output_bytes;
      for (int half : {0, 1}) {
        const Matrices& of = work.layer.matrices[tile.matrix(half)];
        const int output = tile.first_output(half) + threadIdx.x / 2;
        const uint8_t* row = advanced(of.scales + tile.expert * of.scale_expert_bytes, output, row_bytes_);
        next_[half] = row + threadIdx.x % 2 * 4, last_[half] = uintptr_t(row) + scale_byte(like, gemm.width - 1);
        rows_left_[half] = gemm.outputs - output;
        keep(next_[half], last_[half], rows_left_[half]);
      }
    }

    // Words past an edge become zeros.
    CUTE_DEVICE void copy_next(Scales& scales, int, int) {
      uint32_t* to = scales.windows[Scales::place(threadIdx.x / 2)] + threadIdx.x % 2;
      for (int half : {0, 1}) {
        const uint8_t* word = word_of(next_[half]);
        const bool is_inside = int(last_[half] - unsigned(uintptr_t(word))) >= 0;
        for (int far : {0, 64}) {
          copy_async<uint32_t>(far ? advanced(word, far, row_bytes_) : word, to + 2 * Scales::place(half * kHalf + far),
                               is_inside && far < rows_left_[half]);
        }
        next_[half] += step_bytes_;
      }
    }

   private:
    const uint8_t* next_[2];
    unsigned last_[2], step_bytes_, row_bytes_;  // last_ is the low bits of the address of a row's last scale
    int rows_left_[2];
  };

  // Always swapped: only wgmma's left operand can come from registers.
  template <class Function>
  static CUTE_DEVICE void with_sums(int rows, Function work) {
    with_swapped_sums<kMostRows>(rows, work);
  }

  class Multiplier {
   public:
    CUTE_DEVICE Multiplier(const Work& work, const Tile& tile, int warpgroup)
        : rows_(tile.is_down ? of_down(warpgroup) : of_gate_up(warpgroup)) {
      const Matrices& like = work.layer.matrices[tile.matrix(0)];
      step_bytes_ = scale_byte(like, kStep);
      for (int block : {0, 1}) {
        const Matrices& of = work.layer.matrices[tile.matrix(block)];
        gains_[block] = gain_of<Decoder>(of, tile.expert);
        scale_offsets_[block] = scale_byte(like, threadIdx.x % 4 * 32) * 0x10001;
        for (int which : {0, 1}) {  // experts and halves are whole words apart
          const unsigned row = rows_(block, which), skipped = (uintptr_t(of.scales) + row * of.scale_output_bytes) % 4;
          scale_offsets_[block] += (8 * Scales::place(row) + skipped) << 16 * which;
        }
        keep(scale_offsets_[block]);
      }
    }

    // The tensor cores multiply each word's weights while the next word is decoded.
    template <class Sums>
    CUTE_DEVICE void add(const Ring<DecodedNibbles>& ring, int step, Sums& sums) const {
      constexpr int kTogether = kMostRows == kShortRows ? 1 : 2;  // blocks; a shared SM has registers for one
      const Operand<2> right(ring.inputs());
      const uint32_t other_half = step * step_bytes_ % 4 * 0x10001;  // where a step's scale is half a word
      pin(sums.values);
      CUTE_UNROLL
      for (int first = 0; first < 2; first += kTogether) {
        uint32_t words[2][2][4], left[4][kTogether][2][4];
        auto load = [&](int block, int which) {
          load_words(ring.weights() + rows_(block, which) * kStepBytes + threadIdx.x % 4 * 16, words[block][which]);
          const uint32_t offset = (scale_offsets_[block] ^ other_half) >> 16 * which & 0xFFFF;
          return Decoder(*reinterpret_cast<const Stored*>(reinterpret_cast<const uint8_t*>(&ring.scales()) + offset));
        };
        const Decoder decoders[2][2] = {{load(0, 0), load(0, 1)}, {load(1, 0), load(1, 1)}};
        CUTE_UNROLL
        for (int word = 0; word < 4; ++word) {
          if (kTogether == 1 && 4 * first + word > 1) cute::warpgroup_wait<1>();
          CUTE_UNROLL
          for (int i = 0; i < 8 * kTogether; ++i) {
            const int block = first + i / 8, pair = i / 2 % 4, which = i % 2;
            left[word][i / 8][pair / 2][i % 4] = decoders[block][which](words[block][which], word, pair);
          }
          pin(left[word]);
          cute::warpgroup_arrive();
          CUTE_UNROLL
          for (int i = 0; i < 2 * kTogether; ++i) {
            const int k = i / kTogether, block = i % kTogether;
            Wgmma<Bf16, Sums::kWidth>::start(left[word][block][k], right[2 * word + k], sums.values[first + block]);
          }
          if (kTogether == 1 || word == 3) cute::warpgroup_commit_batch();
        }
      }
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
      for_each_row(sums, tile.rows, out, gemm.out_width, [&](uint16_t* at, int i) {
        *reinterpret_cast<uint32_t*>(at) = pack(Number::bf16, sums.values[0][i], sums.values[0][i + 2]);
      });
    }

    // Eight lanes fill two sectors.
    template <class Sums>
    CUTE_DEVICE void store_down(const Work& work, const Tile& tile, Sums& sums, Staging&) const {
      const Gemm& gemm = work.gemms[1];
      const int first = rows_.first / 4 * 4, in_order = rows_.pair_stride > 0 ? 0x3210 : 0x1032;
      const int rows = tile.first_output(0) + first < gemm.outputs ? tile.rows : 0;
      for_each_row(sums, rows, down_rows(gemm, tile) + first, gemm.out_width, [&](uint16_t* at, int i) {
        auto pair = [&](const float* block) { return __byte_perm(pack(Number::bf16, block[i], block[i + 2]), 0, in_order); };
        *reinterpret_cast<uint2*>(at) = {pair(sums.values[0]), pair(sums.values[1])};
      });
    }

   private:
    // Four neighbours.
    static CUTE_DEVICE WeightRows of_down(int warpgroup) {
      const int quad = 32 * warpgroup + threadIdx.x % kWarpgroup / 4;
      return {4 * quad + quad % 2, 2, quad % 2 ? -1 : 1};
    }

    // A thread computes one pair of the down projection's reordered inputs.
    static CUTE_DEVICE int own_pair(int warpgroup) {
      const int quad = threadIdx.x % kWarpgroup / 4;
      return 32 * warpgroup + quad / 8 * 8 + quad % 2 * 4 + quad % 8 / 2;
    }

    static CUTE_DEVICE WeightRows of_gate_up(int warpgroup) {
      return {Inputs::source(own_pair(warpgroup), 0), kHalf, Inputs::source(0, 1)};
    }

    WeightRows rows_;
    unsigned step_bytes_;
    uint32_t scale_offsets_[2];  // of each block's two rows in `Scales`, 16 bits each
    float gains_[2];
  };
};

template <class Decoder>
void run_decoded(const Layer& layer, const Call& call, Arena& arena, Launcher* launch) {
  if (call.schedule.tile_rows > kShortRows || call.schedule.flags & 64) {
    return run_as<GroupedCall<DecodedNibbles<Decoder, kRows>>>(layer, call, arena, launch);
  }
  run_scheduled<Decoder, DecodedNibbles<Decoder, kShortRows>>(layer, call, arena, launch);
}

void dispatch(const Layer& layer, const Call& call, Arena& arena, Launcher* launch) {
  const Number scales = layer.matrices[0].scale_type;
  if (scales == Number::e4m3) return run_decoded<Nvfp4Decoder>(layer, call, arena, launch);
  if (scales == Number::e8m0) return run_decoded<Mxfp4Decoder>(layer, call, arena, launch);
  run_decoded<Int4Decoder>(layer, call, arena, launch);
}

}  // namespace moe
