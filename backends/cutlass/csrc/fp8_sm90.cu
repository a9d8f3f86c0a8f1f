// e4m3 weights with a scale for each 128x128 block, times e4m3 rows with a scale for each 128 columns.

#include "sm90/grouped_gemm.cuh"

namespace moe {

struct Fp8Blocks {
  static constexpr int kStepBytes = kStep, kStages = 4;
  static constexpr bool kScalesEachStep = true;
  using Scales = float;
  using ScalePiece = float;

  static CUTE_DEVICE const uint8_t* find_scales(const Matrices& of, int expert, int first_output, int outputs_left) {
    if (threadIdx.x % 32 > 0 || outputs_left <= 0) return nullptr;
    return of.scales + expert * of.scale_expert_bytes + first_output / kHalf * of.scale_output_bytes;
  }

  // Swapped, a thread needs the scales of a quarter of the rows; unswapped, of two. So full tiles are not swapped.
  template <Projection kProjection, class Work>
  static CUTE_DEVICE void with_shape(int rows, Work work) {
    if (rows > 64) {
      work(Sums<kProjection, false, kHalf>{});
    } else if (rows > 32) {
      work(Sums<kProjection, true, 64>{});
    } else if (rows > 16) {
      work(Sums<kProjection, true, 32>{});
    } else {
      work(Sums<kProjection, true, 16>{});
    }
  }

  template <class Operands, class Notes, class Sums>
  static CUTE_DEVICE void multiply(const Gemm&, const Operands& operands, const Notes& notes, Sums& sums) {
    using namespace cute;
    using Block = Shape<_64, Int<Sums::kWidth>, Int<kStep>>;
    auto mma = make_tiled_mma(GMMA::ss_op_selector<E4m3, E4m3, float, Block>());
    Tensor products = partition_fragment_C(mma, take<0, 2>(Block{}));

    CUTE_UNROLL
    for (int block = 0; block < 2; ++block) {
      const uint8_t* weights = operands.weights[sums.half(block)] + sums.first_output(block) * kStepBytes;
      const uint8_t* inputs = operands.inputs + sums.first_row() * kStep;
      Tensor left = mma.get_slice(0).partition_fragment_A(operand<64>(Sums::kSwapped ? weights : inputs));
      Tensor right = mma.get_slice(0).partition_fragment_B(operand<Sums::kWidth>(Sums::kSwapped ? inputs : weights));

      start_products(mma, left, right, products);
      float scales[Sums::kValues];  // few are distinct
      CUTE_UNROLL
      for (int i = 0; i < Sums::kValues; ++i) {
        scales[i] = notes.input_scales[sums.row(i)] * notes.weight_scales[sums.half(block)];
      }
      await_products(products);
      CUTE_UNROLL
      for (int i = 0; i < Sums::kValues; ++i) sums.values[block][i] += scales[i] * products(i);
    }
  }
};

}  // namespace moe

MOE_EXPORT_GEMMS(moe::Fp8Blocks)
