// e4m3 or int8 weights, times rows of the same with a scale for each 128 columns. The scale of a block of weights
// multiplies each step's sums, and that of a row is left to the epilogue.

#include "sm90/formats/staged_stores.cuh"
#include "sm90/library.cuh"

namespace moe {

struct ByteWeights : StagedWeights {
  using Element = std::conditional_t<kIsInt8, int8_t, E4m3>;
  using Inputs = GroupScaledInputs;
  static constexpr int kBlockK = kGroupSize, kMaxStages = 4, kRowsPerShape = 64, kProducerRegisters = 56;
  // Swapped, a thread needs the scales of a quarter of the rows; unswapped, of two. So full tiles are not swapped.
  static constexpr int kMaxSwappedRows = 64;
  static constexpr bool kTakesTurns = kBlockScales;  // the other formats lose as much as this one gains

  struct Scales {
    float inputs[kBlockM], weights[2];
  };

  // Each thread copies a row's scale, and the last two also those of the halves' blocks.
  class ScaleLoader {
   public:
    CUTE_DEVICE ScaleLoader(const Params& params, const Tile& tile, int) {
      const Gemm& gemm = params.gemms[tile.is_down()];
      const int half = threadIdx.x % 2, block = min(tile.first_output(half, kHalfN), gemm.outputs - 1) / kHalfN;
      const View& scales = params.layer.projections[tile.projection(half)].scales;
      of_row_ = gemm.input_scales + tile.source(params, threadIdx.x) * gemm.scale_row_stride;
      of_half_ = row_of(scales, tile.expert, block);
      row_stride_ = gemm.scale_step_stride, half_bytes_ = scales.column_bytes;
      kBlockScales ? keep(of_half_, row_stride_, half_bytes_) : keep(row_stride_);
    }

    CUTE_DEVICE void copy_next(const Params&, const Tile&, const Pipeline<ByteWeights>& pipeline, int) {
      Scales& scales = pipeline.scales();
      copy_async<float>(of_row_, &scales.inputs[thread_]);
      if (kBlockScales && thread_ >= kWarpgroup - 2) copy_async<float>(of_half_, &scales.weights[thread_ % 2]);
      of_row_ += row_stride_, of_half_ += half_bytes_;
    }

   private:
    const float* of_row_;
    const uint8_t* of_half_;
    unsigned row_stride_, half_bytes_;
    const int thread_ = opaque(threadIdx.x);
  };

  struct Consumer : StagedConsumer {
    int first_row;  // of an unswapped thread

    CUTE_DEVICE Consumer(const Params&, const Tile&, int warpgroup)
        : first_row(opaque(Accumulators<false, kHalfN>{{}, warpgroup}.row(0))) {}

    // Sums start from zero at every step, for its scales, and because wgmma adds fp8 products with fewer bits than
    // fp32.
    template <class Acc>
    CUTE_DEVICE void add(const Pipeline<ByteWeights>& pipeline, int, Acc& acc) const {
      using Instruction = Wgmma<Element, Acc::kWidth>;
      typename Instruction::Sum products[Acc::kValues];
      CUTE_UNROLL
      for (int block = 0; block < 2; ++block) {
        const Operand<> weights(pipeline.weights() + acc.first_weight_row(block) * kBlockKBytes);
        const Operand<> inputs(pipeline.inputs() + acc.first_row() * kBlockK);
        pin(products);
        if (kTakesTurns) await_turn(acc.warpgroup);
        cute::warpgroup_arrive();
        CUTE_UNROLL
        for (int k = 0; k < kInstructionsPerPanel; ++k) {
          Instruction::start(Acc::kSwapped ? weights[k] : inputs[k], Acc::kSwapped ? inputs[k] : weights[k], products,
                             k > 0);
        }
        cute::warpgroup_commit_batch();
        if (kTakesTurns) pass_turn(acc.warpgroup);
        float scales[Acc::kValues];  // few are distinct
        CUTE_UNROLL
        for (int i = 0; i < Acc::kValues; ++i) {
          scales[i] = pipeline.scales().inputs[Acc::kSwapped ? acc.row(i) : first_row + i / 2 % 2 * 8] *
                      (kBlockScales ? pipeline.scales().weights[block] : 1.f);
        }
        await(products);
        CUTE_UNROLL
        for (int i = 0; i < Acc::kValues; ++i) {
          acc.values[block][i] += scales[i] * (kIsInt8 ? float(int(products[i])) : products[i]);
        }
      }
    }

    template <class Acc>
    CUTE_DEVICE void store_activated(const Params& params, const Tile& tile, int output, Acc& acc,
                                     Staging& staging) const {
      store_quantized(params.activated, tile, output, acc, staging);
    }
  };
};

void dispatch(const Layer& layer, const Call& call, Arena& arena, Launcher* launch) {
  run_scheduled<ByteWeights>(layer, call, arena, launch);
}

}  // namespace moe
