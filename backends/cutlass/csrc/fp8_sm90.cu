// e4m3 weights with a scale for each 128x128 block, times e4m3 rows with a scale for each 128 columns.

#include "sm90/matrix_vector.cuh"
#include "sm90/staged_stores.cuh"

namespace moe {

struct Fp8Blocks : SharedWeights {
  using Inputs = GroupScaledInputs;
  static constexpr int kStep = kGroup, kMostStages = 4, kRowsPerShape = 64, kLoaderRegisters = 56;

  struct Scales {
    float inputs[kRows], weights[2];
  };

  // Each thread copies a row's scale, and the last two also the halves'.
  class ScaleLoader {
   public:
    CUTE_DEVICE ScaleLoader(const Work& work, const Tile& tile, int) {
      const Gemm& gemm = work.gemms[tile.is_down()];
      const int half = threadIdx.x % 2, block = min(tile.first_output(half), gemm.outputs - 1) / kHalf;
      const Matrices& of = work.layer.matrices[tile.matrix(half)];
      of_row_ = gemm.input_scales + tile.source(work, threadIdx.x) * gemm.scale_row_stride;
      of_half_ = advanced(of.scales + tile.expert * of.scale_expert_bytes, block, of.scale_output_bytes);
      row_stride_ = gemm.scale_step_stride, half_bytes_ = of.scale_input_bytes;
      keep(of_half_, row_stride_, half_bytes_);
    }

    CUTE_DEVICE void copy_next(const Work&, const Tile&, const Ring<Fp8Blocks>& ring, int) {
      Scales& scales = ring.scales();
      copy_async<float>(of_row_, &scales.inputs[thread_]);
      if (thread_ >= kWarpgroup - 2) copy_async<float>(of_half_, &scales.weights[thread_ % 2]);
      of_row_ += row_stride_, of_half_ += half_bytes_;
    }

   private:
    const float* of_row_;
    const uint8_t* of_half_;
    unsigned row_stride_, half_bytes_;
    const int thread_ = opaque(threadIdx.x);
  };

  // Swapped, a thread needs the scales of a quarter of the rows; unswapped, of two. So full tiles are not swapped.
  template <class Function>
  static CUTE_DEVICE void with_sums(int rows, Function work) {
    if (rows > 64) return work(Sums<false, kHalf>{});
    with_swapped_sums<64>(rows, work);
  }

  struct Multiplier {
    int first_row;  // of an unswapped thread

    CUTE_DEVICE Multiplier(const Work&, const Tile&, int warpgroup)
        : first_row(opaque(Sums<false, kHalf>{{}, warpgroup}.row(0))) {}

    // wgmma sums fp8 products with fewer bits than fp32, so it starts from zero at every step.
    template <class Sums>
    CUTE_DEVICE void add(const Ring<Fp8Blocks>& ring, int, Sums& sums) const {
      float products[Sums::kValues];
      CUTE_UNROLL
      for (int block = 0; block < 2; ++block) {
        const Operand<> weights(ring.weights() + sums.first_weight_row(block) * kStepBytes);
        const Operand<> inputs(ring.inputs() + sums.first_row() * kStep);
        pin(products);
        cute::warpgroup_arrive();
        CUTE_UNROLL
        for (int k = 0; k < kInstructionsPerPanel; ++k) {
          Wgmma<E4m3, Sums::kWidth>::start(Sums::kSwapped ? weights[k] : inputs[k],
                                           Sums::kSwapped ? inputs[k] : weights[k], products, k > 0);
        }
        cute::warpgroup_commit_batch();
        float scales[Sums::kValues];  // few are distinct
        CUTE_UNROLL
        for (int i = 0; i < Sums::kValues; ++i) {
          scales[i] = ring.scales().inputs[Sums::kSwapped ? sums.row(i) : first_row + i / 2 % 2 * 8] *
                      ring.scales().weights[block];
        }
        await(products);
        CUTE_UNROLL
        for (int i = 0; i < Sums::kValues; ++i) sums.values[block][i] += scales[i] * products[i];
      }
    }

    template <class Sums>
    CUTE_DEVICE void finish(const Scales&, Sums&) const {}

    template <class Sums>
    CUTE_DEVICE int weight_row(const Sums& sums, int block, int i) const {
      return sums.weight_row(block, i);
    }

    template <class Sums>
    CUTE_DEVICE void store_activated(const Work& work, const Tile& tile, Sums& sums, Staging& staging) const {
      store_quantized(work.activated, tile, sums, staging);
    }

    template <class Sums>
    CUTE_DEVICE void store_down(const Work& work, const Tile& tile, Sums& sums, Staging& staging) const {
      if (work.call.type == Number::bf16) return store_down_rows<Number::bf16>(work, tile, sums, staging);
      store_down_rows<Number::fp16>(work, tile, sums, staging);
    }
  };
};

void dispatch(const Layer& layer, const Call& call, Arena& arena, Launcher* launch) {
  if (call.type == Number::bf16) return run_scheduled<E4m3Decoder<Number::bf16>, Fp8Blocks>(layer, call, arena, launch);
  run_scheduled<E4m3Decoder<Number::fp16>, Fp8Blocks>(layer, call, arena, launch);
}

}  // namespace moe
