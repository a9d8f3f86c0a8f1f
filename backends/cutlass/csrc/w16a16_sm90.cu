// bf16 or fp16 weights, times rows of the same type.

#include "sm90/formats/staged_stores.cuh"
#include "sm90/library.cuh"

namespace moe {

template <class Element, Dtype kType>
struct PlainWeights : StagedWeights {
  using Inputs = PlainInputs;
  static constexpr int kBlockK = kPanelWidth / 2, kMaxStages = 5, kRowsPerShape = 32, kProducerRegisters = 72;
  // Unswapped, one instruction takes both halves, which reads the least shared memory.
  static constexpr int kMaxSwappedRows = 96;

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
            Wgmma<Element, Acc::kWidth>::start(weights[k], inputs[k], acc.values[block]);
          }
        } else {
          Wgmma<Element, 2 * kHalfN>::start(inputs[k], Operand<>(pipeline.weights())[k], &acc.values[0][0]);
        }
      }
      cute::warpgroup_commit_batch();
      await(acc.values);
    }

    template <class Acc>
    CUTE_DEVICE void store_activated(const Params& params, const Tile& tile, Acc& acc, Staging& staging) const {
      const Activated& to = params.activated;
      store_rows<kType, 1>(to.at<uint16_t>(tile.first_row) + tile.n_block * kHalfN, to.width, params.layer.intermediate,
                           tile, acc, staging);
    }

    template <class Acc>
    CUTE_DEVICE void store_down(const Params& params, const Tile& tile, Acc& acc, Staging& staging) const {
      store_down_rows<kType>(params, tile, acc, staging);
    }
  };
};

template <class Element, Dtype kType>
constexpr auto run_plain = run_scheduled<PlainDecoder<kType>, PlainWeights<Element, kType>>;

void dispatch(const Layer& layer, const Call& call, Arena& arena, Launcher* launch) {
  if (call.type == Dtype::bf16) return run_plain<Bf16, Dtype::bf16>(layer, call, arena, launch);
  run_plain<Fp16, Dtype::fp16>(layer, call, arena, launch);
}

}  // namespace moe
