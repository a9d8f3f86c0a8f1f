// int4 weights with a scale for each row and group, times e4m3 rows with one scale each.
// The integers become e4m3 exactly, in registers, and the group scales multiply fp32 sums.

#include "sm90/layer.cuh"
#include "sm90/nibbles.cuh"

namespace moe {

// Picks four of the eight bytes by four nibbles. A nibble of 8 or more gives the byte's top bit, repeated.
CUTE_DEVICE uint32_t look_up(uint64_t bytes, uint32_t nibbles) {
  uint32_t picked;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(picked) : "r"(uint32_t(bytes)), "r"(uint32_t(bytes >> 32)), "r"(nibbles));
  return picked;
}

// A literal 2 would become a shift, on the ALU that decoding already fills. This way the FMA unit multiplies.
__constant__ uint32_t two = 2;

// Eight nibbles, each a value plus 8, as eight e4m3. No byte of either table has its top bit set, so each gives
// zero for the other's nibbles. The negative codes are all even, and are kept halved to clear that bit.
CUTE_DEVICE void decode(uint32_t nibbles, uint32_t& first, uint32_t& second) {
  constexpr uint64_t kMinus8ToMinus1 = 0xB8'C0'C4'C8'CA'CC'CE'D0, kZeroTo7 = 0x4E'4C'4A'48'44'40'38'00;
  const uint32_t flipped = nibbles ^ 0x88888888;
  first = two * look_up(kMinus8ToMinus1 / 2, nibbles) + look_up(kZeroTo7, flipped);
  second = two * look_up(kMinus8ToMinus1 / 2, nibbles >> 16) + look_up(kZeroTo7, flipped >> 16);
}

template <int most_rows>
struct Int4Groups {
  using Inputs = RowScaledInputs;
  using Staging = NoStaging;
  static constexpr int kStep = kGroup, kStepBytes = kNibbleStepBytes, kMostRows = most_rows, kMostStages = 8;
  static constexpr int kLoaderRegisters = kMostRows == kShortRows ? 48 : 40;

  struct alignas(16) Scales {
    uint32_t weights[2][kHalf];  // of which 16-bit scales fill half
    float inputs[kRows];         // at the last step
  };

  // The weights' scales lie as [experts, groups, outputs]. The last two warps copy a half's each.
  class ScaleLoader {
   public:
    CUTE_DEVICE ScaleLoader(const Work& work, const Tile& tile) {
      const Gemm& gemm = work.gemms[tile.is_down];
      const int half = threadIdx.x / 32 % 2, first = tile.first_output(half), byte = threadIdx.x % 32 * 16;
      const Matrices& of = work.layer.matrices[tile.matrix(half)];
      of_row_ = gemm.input_scales + tile.source(work, threadIdx.x);
      of_weights_ = of.scales + tile.expert * of.scale_expert_bytes + (first * of.scale_output_bytes + byte);
      group_bytes_ = of.scale_input_bytes, shift_ = of.scale_shift;
      has_weights_ = threadIdx.x >= 64 && byte < min(gemm.outputs - first, kHalf) * int(of.scale_output_bytes);
      keep(of_weights_, group_bytes_, shift_);
    }

    CUTE_DEVICE void copy_next(Scales& scales, int step, int steps) const {
      if (step == steps - 1) copy_async<float>(of_row_, &scales.inputs[threadIdx.x]);
      if (!has_weights_) return;
      copy_async<uint4>(advanced(of_weights_, step * kStep >> shift_, group_bytes_), scales.weights[0] + threadIdx.x % 64 * 4);
    }

   private:
    const float* of_row_;
    const uint8_t* of_weights_;
    int group_bytes_, shift_;
    bool has_weights_;
  };

  // Always swapped: only wgmma's left operand can come from registers.
  template <class Function>
  static CUTE_DEVICE void with_sums(int rows, Function work) {
    with_swapped_sums<kMostRows>(rows, work);
  }

  class Multiplier {
   public:
    // A thread has two neighbouring rows of each half. Every other quad swaps them, and so reads other banks.
    CUTE_DEVICE Multiplier(const Work& work, const Tile& tile, int warpgroup)
        : first_(64 * warpgroup + threadIdx.x % kWarpgroup / 4 * 2),
          type_(Number(uniform(int(work.layer.matrices[tile.matrix(0)].scale_type)))) {
      own_bytes_ = (first_ + is_swapped()) * kStepBytes + threadIdx.x % 4 * 16;
      keep(own_bytes_);
    }

    // wgmma sums fp8 products with fewer bits than fp32, so it starts from zero at every step.
    template <class Sums>
    CUTE_DEVICE void add(const Ring<Int4Groups>& ring, int, Sums& sums) const {
      const Operand<> right(ring.inputs());
      float products[Sums::kValues];
      uint32_t words[2][4], left[4][4];
      CUTE_UNROLL
      for (int block = 0; block < 2; ++block) {
        for (int which : {0, 1}) {
          load_words(ring.weights() + block * kHalf * kStepBytes + (own_bytes_ ^ which * kStepBytes), words[which]);
        }
        pin(products);
        CUTE_UNROLL
        for (int k = 0; k < 4; ++k) {  // the tensor cores multiply each word's weights while the next is decoded
          for (int which : {0, 1}) decode(words[which][k], left[k][which], left[k][2 + which]);
          pin(left[k]);
          cute::warpgroup_arrive();
          Wgmma<E4m3, Sums::kWidth>::start(left[k], right[k], products, k > 0);
        }
        cute::warpgroup_commit_batch();
        const float2 scales = in_own_order(scales_of(ring.scales().weights[block]));
        await(products);
        CUTE_UNROLL
        for (int i = 0; i < Sums::kValues; ++i) sums.values[block][i] += (i / 2 % 2 ? scales.y : scales.x) * products[i];
      }
    }

    template <class Sums>
    CUTE_DEVICE void finish(const Scales& scales, Sums& sums) const {
      CUTE_UNROLL
      for (int i = 0; i < Sums::kValues; ++i) {
        const float scale = scales.inputs[sums.row(i)];
        sums.values[0][i] *= scale, sums.values[1][i] *= scale;
      }
    }

    template <class Sums>
    CUTE_DEVICE int weight_row(const Sums&, int block, int i) const {
      return block * kHalf + first_ + (i / 2 % 2 ^ is_swapped());
    }

    // As fp32, since a row's scale spans several tiles.
    template <class Sums>
    CUTE_DEVICE void store_activated(const Gemm& gemm, const Tile& tile, Sums& sums, Staging&) const {
      const int output = tile.column * kHalf + first_;
      float* out = static_cast<float*>(gemm.out) + int64_t(tile.first_row) * gemm.out_width + output;
      for_each_row(sums, output < gemm.outputs ? tile.rows : 0, out, gemm.out_width, [&](float* at, int i) {
        *reinterpret_cast<float2*>(at) = in_own_order({sums.values[0][i], sums.values[0][i + 2]});
      });
    }

    template <class Sums>
    CUTE_DEVICE void store_down(const Work& work, const Tile& tile, Sums& sums, Staging&) const {
      const Gemm& gemm = work.gemms[1];
      const int outputs_left = gemm.outputs - tile.first_output(0) - first_, in_order = is_swapped() ? 0x1032 : 0x3210;
      for_each_row(sums, outputs_left > 0 ? tile.rows : 0, down_rows(gemm, tile) + first_, gemm.out_width, [&](uint16_t* at, int i) {
        for (int block : {0, 1}) {
          const uint32_t pair = __byte_perm(pack(work.type, sums.values[block][i], sums.values[block][i + 2]), 0, in_order);
          if (block * kHalf < outputs_left) *reinterpret_cast<uint32_t*>(at + block * kHalf) = pair;
        }
      });
    }

   private:
    static CUTE_DEVICE bool is_swapped() { return threadIdx.x / 4 % 2; }
    static CUTE_DEVICE float2 in_own_order(float2 two) { return is_swapped() ? float2{two.y, two.x} : two; }

    CUTE_DEVICE float2 scales_of(const uint32_t (&half)[kHalf]) const {
      const unsigned pair = unsigned(own_bytes_) / (2 * kStepBytes);
      return type_ == Number::fp32 ? reinterpret_cast<const float2*>(half)[pair] : unpack(type_, half[pair]);
    }

    int first_, own_bytes_;
    Number type_;
  };
};

void dispatch(const Layer& layer, const Call& call, Arena& arena, Launcher* launch) {
  if (call.schedule.tile_rows > kShortRows || call.schedule.flags & 64) return run_as<GroupedCall<Int4Groups<kRows>>>(layer, call, arena, launch);
  run_as<GroupedCall<Int4Groups<kShortRows>>>(layer, call, arena, launch);
}

}  // namespace moe
