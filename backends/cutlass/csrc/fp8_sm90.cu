// e4m3 weights with a scale for each 128x128 block, times e4m3 rows with a scale for each 128 columns.

#include "sm90/layer.cuh"
#include "sm90/staged_stores.cuh"

namespace moe {

struct Fp8Blocks {
  using Inputs = GroupScaledInputs;
  using Staging = moe::Staging;
  static constexpr int kStep = kGroup, kStepBytes = kStep, kMostStages = 4, kLoaderRegisters = 40;

  struct Scales {
    float inputs[kRows], weights[2];
  };

  // Each thread copies a row's scale, and the last two also the halves'.
  class ScaleLoader {
   public:
    CUTE_DEVICE ScaleLoader(const Work& work, const Tile& tile)
        : of_row_(tile.source(work, threadIdx.x) * work.gemms[tile.is_down].scale_row_stride) {}

    CUTE_DEVICE void copy(const Work& work, const Tile& tile, int step, Scales& scales) const {
      const Gemm& gemm = work.gemms[tile.is_down];
      if (threadIdx.x < tile.rows) {
        copy_async<float>(gemm.input_scales + (of_row_ + step * gemm.scale_step_stride), &scales.inputs[threadIdx.x]);
      }
      const int half = threadIdx.x % 2;
      if (threadIdx.x < kWarpgroup - 2 || tile.first_output(half) >= gemm.outputs) return;
      const Matrices& of = work.layer.matrices[tile.matrix(half)];
      copy_async<float>(of.scales + tile.expert * of.scale_expert_bytes +
                            tile.first_output(half) / kHalf * of.scale_output_bytes + step * of.scale_input_bytes,
                        &scales.weights[half]);
    }

   private:
    int of_row_;
  };

  // Swapped, a thread needs the scales of a quarter of the rows; unswapped, of two. So full tiles are not swapped.
  template <class Function>
  static CUTE_DEVICE void with_sums(int rows, Function work) {
    if (rows > 64) return work(Sums<false, kHalf>{});
    with_swapped_sums<16, 32, 64>(rows, work);
  }

  struct Multiplier {
    CUTE_DEVICE Multiplier(const Work&, const Tile&, int) {}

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
          scales[i] = ring.scales().inputs[sums.row(i)] * ring.scales().weights[block];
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
    CUTE_DEVICE void store_activated(const Gemm& gemm, const Tile& tile, Sums& sums, Staging& staging) const {
      store_quantized(gemm, tile, sums, staging);
    }

    template <class Sums>
    CUTE_DEVICE void store_down(const Work& work, const Tile& tile, Sums& sums, Staging& staging) const {
      if (work.type == Number::bf16) return store_rows<Number::bf16, 2>(work.gemms[1], tile, sums, staging);
      store_rows<Number::fp16, 2>(work.gemms[1], tile, sums, staging);
    }
  };
};

void dispatch(const Layer& layer, const Call& call, Arena& arena, Launcher* launch) {
  run_as<GroupedCall<Fp8Blocks>>(layer, call, arena, launch);
}

}  // namespace moe
