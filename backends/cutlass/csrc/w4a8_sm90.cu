// int4 weights with a scale for each row and group, times e4m3 rows with one scale each.
// The integers become e4m3 exactly, in registers, and the group scales multiply fp32 sums.

#include "sm90/grouped_gemm.cuh"

namespace moe {

// Picks four of the eight bytes by four nibbles. A nibble of 8 or more gives the byte's top bit, repeated.
CUTE_DEVICE uint32_t look_up(uint64_t bytes, uint32_t nibbles) {
  uint32_t picked;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(picked) : "r"(uint32_t(bytes)), "r"(uint32_t(bytes >> 32)), "r"(nibbles));
  return picked;
}

// A literal 2 would become a shift, on the ALU that decoding already fills. This way the FMA unit multiplies.
__constant__ uint32_t two = 2;

// Four nibbles, each a value plus 8, as four e4m3. No byte of either table has its top bit set, so each gives
// zero for the other's nibbles. The negative codes are all even, and are kept halved to clear that bit.
CUTE_DEVICE uint32_t decode(uint32_t nibbles) {
  constexpr uint64_t kMinus8ToMinus1 = 0xB8'C0'C4'C8'CA'CC'CE'D0, kZeroTo7 = 0x4E'4C'4A'48'44'40'38'00;
  return two * look_up(kMinus8ToMinus1 / 2, nibbles) + look_up(kZeroTo7, nibbles ^ 0x8888);
}

struct Int4Groups {
  static constexpr int kStepBytes = kStep / 2, kStages = 5;
  static constexpr bool kScalesEachStep = false;

  struct alignas(16) Scales {
    uint32_t words[kHalf];  // of which 16-bit scales fill half

    // It has no branch, which narrow tiles would have to wait for.
    CUTE_DEVICE float at(int output, Float type) const {
      const uint32_t word = words[type == Float::fp32 ? output : output / 2];
      const uint32_t bits = look_up(word, type == Float::fp32 ? 0x3210 : output % 2 ? 0x3244 : 0x1044);
      return type == Float::fp16 ? __high2float(reinterpret_cast<const __half2&>(bits)) : __uint_as_float(bits);
    }
  };

  using ScalePiece = uint4;

  static CUTE_DEVICE const uint8_t* find_scales(const Matrices& of, int expert, int first_output, int outputs_left) {
    const int byte = threadIdx.x % 32 * sizeof(ScalePiece);
    if (byte >= min(outputs_left, kHalf) * of.scale_output_bytes) return nullptr;
    return of.scales + expert * of.scale_expert_bytes + first_output * of.scale_output_bytes + byte;
  }

  // Always swapped: only wgmma's left operand can come from registers.
  template <Projection kProjection, class Work>
  static CUTE_DEVICE void with_shape(int rows, Work work) {
    if (rows > 96) {
      work(Sums<kProjection, true, 128>{});
    } else if (rows > 64) {
      work(Sums<kProjection, true, 96>{});
    } else if (rows > 32) {
      work(Sums<kProjection, true, 64>{});
    } else if (rows > 16) {
      work(Sums<kProjection, true, 32>{});
    } else {
      work(Sums<kProjection, true, 16>{});
    }
  }

  template <class Operands, class Notes, class Sums>
  static CUTE_DEVICE void multiply(const Gemm& arguments, const Operands& operands, const Notes& notes, Sums& sums) {
    using namespace cute;
    using Block = Shape<_64, Int<Sums::kWidth>, Int<kStep>>;
    auto mma = make_tiled_mma(GMMA::rs_op_selector<E4m3, E4m3, float, Block>());
    Tensor right = mma.get_slice(0).partition_fragment_B(operand<Sums::kWidth>(operands.inputs));
    Tensor left = make_tensor<E4m3>(partition_shape_A(mma, select<0, 2>(Block{})));
    Tensor products = partition_fragment_C(mma, take<0, 2>(Block{}));

    CUTE_UNROLL
    for (int block = 0; block < 2; ++block) {
      const int half = sums.half(block), row = sums.output(block, 0);
      decode_block(operands.weights[half], row, recast<uint32_t>(left)(_, 0, _));
      start_products(mma, left, right, products);
      const Float type = arguments.halves[block].scale_type;
      const float scales[] = {notes.weight_scales[half].at(row, type), notes.weight_scales[half].at(row + 8, type)};
      await_products(products);
      CUTE_UNROLL
      for (int i = 0; i < Sums::kValues; ++i) sums.values[block][i] += scales[i / 2 % 2] * products(i);
    }
  }

 private:
  // A thread's part of wgmma's left operand: of each 32 inputs, two runs of four, 16 apart, in `row` and 8 below it.
  template <class Words>
  static CUTE_DEVICE void decode_block(const uint8_t* weights, int row, Words words) {
    CUTE_UNROLL
    for (int k = 0; k < kStep / 32; ++k) {
      const uint8_t* chunk = weights + row * kStepBytes + (k ^ (row / 2 % 4)) * 16;  // TMA's 64-byte swizzle
      CUTE_UNROLL
      for (int i = 0; i < 4; ++i) {
        words(i, k) =
            decode(reinterpret_cast<const uint16_t*>(chunk + i % 2 * 8 * kStepBytes + i / 2 * 8)[threadIdx.x % 4]);
      }
    }
    CUTE_UNROLL
    for (int i = 0; i < cute::size(words); ++i) cute::warpgroup_fence_operand(words(i));
  }
};

}  // namespace moe

MOE_EXPORT_GEMMS(moe::Int4Groups)
