// bf16 or fp16 weights, times rows of the same type.

#include "sm90/formats/staged_stores.cuh"
#include "sm90/library.cuh"

namespace moe {

struct PlainWeights : StagedWeights {
  using Inputs = PlainInputs;
  static constexpr int kBlockK = kPanelWidth / 2, kMaxStages = 5, kRowsPerShape = 32, kProducerRegisters = 72;
  // Unswapped, one instruction takes both halves, which reads the least shared memory.
  static constexpr int kMaxSwappedRows = 96;
  static constexpr bool kPairs = true;

  struct Scales {};

  struct ScaleLoader {
    CUTE_DEVICE ScaleLoader(const Params&, const Tile&, int) {}
    CUTE_DEVICE void copy_next(const Params&, const Tile&, const Pipeline<PlainWeights>&, int) {}
  };

  struct Consumer : StagedConsumer {
    CUTE_DEVICE Consumer(const Params&, const Tile&, int) {}

    template <class Acc>
    CUTE_DEVICE void add(const Pipeline<PlainWeights>& pipeline, int, Acc& acc) const {
      const Operand<> inputs(pipeline.inputs() + acc.first_row() * kPanelWidth);
      pin(acc.values);
      cute::warpgroup_arrive();
      CUTE_UNROLL
      for (int k = 0; k < kInstructionsPerPanel; ++k) {
        if constexpr (Acc::kSwapped) {
          for (int block : {0, 1}) {
            const Operand<> weights(pipeline.weights() + acc.first_weight_row(block) * kBlockKBytes);
            Wgmma<Half, Acc::kWidth>::start(weights[k], inputs[k], acc.values[block]);
          }
        } else {
          Wgmma<Half, 2 * kHalfN>::start(inputs[k], Operand<>(pipeline.weights())[k], acc);
        }
      }
      cute::warpgroup_commit_batch();
      await(acc.values);
    }

    template <class Acc>
    CUTE_DEVICE void store_kept(const Params& params, const Tile& tile, Acc& acc, Staging& staging) const {
      store_staged<2>(
          tile, acc, staging, [&](int row) { return tile.kept_row(params, row); },
          [&](int weight_row) { return tile.kept_column(params, weight_row, kHalfN); });
    }

    template <class Acc>
    CUTE_DEVICE void store_activated(const Params& params, const Tile& tile, int output, Acc& acc,
                                     Staging& staging) const {
      const Activated& to = params.activated;
      store_rows<1>(to.at<uint16_t>(tile.first_row) + output, to.width, to.width - output, tile, acc, staging);
    }
  };
};

void dispatch(const Layer& layer, const Call& call, Arena& arena, Launcher* launch) {
  run_scheduled<PlainWeights>(layer, call, arena, launch);
}

}  // namespace moe
