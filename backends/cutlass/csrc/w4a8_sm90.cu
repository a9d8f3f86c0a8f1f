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

struct Int4Groups {
  using Inputs = RowScaledInputs;
  using Staging = NoStaging;
  static constexpr int kStep = kGroup, kStepBytes = kNibbleStepBytes, kMostStages = 8, kLoaderRegisters = 40;

  struct alignas(16) Scales {
    uint32_t weights[2][kHalf];  // of which 16-bit scales fill half
    float inputs[kRows];         // at the last step
  };

  // The weights' scales lie as [experts, groups, outputs]. The last two warps copy a half's each.
  class ScaleLoader {
   public:
    CUTE_DEVICE ScaleLoader(const Work& work, const Tile& tile) : of_row_(tile.source(work, threadIdx.x)) {}

    CUTE_DEVICE void copy(const Work& work, const Tile& tile, int step, Scales& scales) const {
      const Gemm& gemm = work.gemms[tile.is_down];
      if (step == gemm.steps - 1) copy_async<float>(gemm.input_scales + of_row_, &scales.inputs[threadIdx.x]);
      if (threadIdx.x < 64) return;
      const int half = threadIdx.x / 32 % 2, first = tile.first_output(half), byte = threadIdx.x % 32 * 16;
      const Matrices& of = work.layer.matrices[tile.matrix(half)];
      const int size = of.scale_output_bytes;
      if (byte >= min(gemm.outputs - first, kHalf) * size) return;
      copy_async<uint4>(of.scales + tile.expert * of.scale_expert_bytes +
                            (step * kStep >> of.scale_shift) * of.scale_input_bytes + (first * size + byte),
                        &scales.weights[half][byte / 4]);
    }

   private:
    int of_row_;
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
          type_(Number(uniform(int(work.layer.matrices[tile.matrix(0)].scale_type)))) {}

    // wgmma sums fp8 products with fewer bits than fp32, so it starts from zero at every step.
    template <class Sums>
    CUTE_DEVICE void add(const Ring<Int4Groups>& ring, int, Sums& sums) const {
      const Operand<> right(ring.inputs());
      float products[Sums::kValues];
      uint32_t words[2][4], left[4][4];
      CUTE_UNROLL
      for (int block = 0; block < 2; ++block) {
        for (int which : {0, 1}) rows_.load(ring.weights(), block, which, words[which]);
        pin(products);
        CUTE_UNROLL
        for (int k = 0; k < 4; ++k) {  // the tensor cores multiply each word's weights while the next is decoded
          for (int which : {0, 1}) decode(words[which][k], left[k][which], left[k][2 + which]);
          pin(left[k]);
          cute::warpgroup_arrive();
          Wgmma<E4m3, Sums::kWidth>::start(left[k], right[k], products, k > 0);
        }
        cute::warpgroup_commit_batch();
        const float scales[] = {scale_of(ring.scales(), rows_(block, 0)), scale_of(ring.scales(), rows_(block, 1))};
        await(products);
        CUTE_UNROLL
        for (int i = 0; i < Sums::kValues; ++i) sums.values[block][i] += scales[i / 2 % 2] * products[i];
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
      return rows_(block, i / 2 % 2);
    }

    // As fp32, since a row's scale spans several tiles. Eight lanes fill a sector.
    template <class Sums>
    CUTE_DEVICE void store_activated(const Gemm& gemm, const Tile& tile, Sums& sums, Staging&) const {
      const int output = tile.column * kHalf + rows_.first;
      if (output >= gemm.outputs) return;
      float* out = static_cast<float*>(gemm.out) + int64_t(tile.first_row) * gemm.out_width + output;
      for_each_row(tile, sums, [&](int row, int i) {
        for (int which : {0, 1}) out[row * gemm.out_width + 8 * which] = sums.values[0][i + 2 * which];
      });
    }

    template <class Sums>
    CUTE_DEVICE void store_down(const Work& work, const Tile& tile, Sums& sums, Staging&) const {
      if (work.type == Number::bf16) return store_fours<Number::bf16>(work.gemms[1], tile, sums);
      store_fours<Number::fp16>(work.gemms[1], tile, sums);
    }

   private:
    static CUTE_DEVICE WeightRows of_gate_up(int warpgroup) {
      const int quad = threadIdx.x % kWarpgroup / 4;
      return {64 * warpgroup + quad / 8 * 16 + quad % 8, kHalf, 8};
    }

    // It has no branch, which narrow tiles would have to wait for.
    CUTE_DEVICE float scale_of(const Scales& scales, unsigned row) const {
      const uint32_t word = scales.weights[row / kHalf][row % kHalf >> (type_ != Number::fp32)];
      const uint32_t bits = look_up(word, type_ == Number::fp32 ? 0x3210 : row % 2 ? 0x3244 : 0x1044);
      return type_ == Number::fp16 ? __high2float(as<__half2>(bits)) : as<float>(bits);
    }

    WeightRows rows_;
    Number type_;
  };
};

void dispatch(const Layer& layer, const Call& call, Arena& arena, Launcher* launch) {
  run_as<GroupedCall<Int4Groups>>(layer, call, arena, launch);
}

}  // namespace moe
