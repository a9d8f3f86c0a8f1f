// bf16 or fp16 weights, times rows of the same type.

#include "sm90/matrix_vector.cuh"
#include "sm90/staged_stores.cuh"

namespace moe {

template <class Element, Number kType>
struct PlainWeights : SharedWeights {
  using Inputs = PlainInputs;
  static constexpr int kStep = kPanelWidth / 2, kMostStages = 5, kRowsPerShape = 32, kLoaderRegisters = 72;

  struct Scales {};

  struct ScaleLoader {
    CUTE_DEVICE ScaleLoader(const Work&, const Tile&, int) {}
    CUTE_DEVICE void copy_next(const Work&, const Tile&, const Ring<PlainWeights>&, int) {}
  };

  // Unswapped, one instruction takes both halves, which reads the least shared memory.
  template <class Function>
  static CUTE_DEVICE void with_sums(int rows, Function work) {
    if (rows > 96) return work(Sums<false, kHalf>{});
    with_swapped_sums<96>(rows, work);
  }

  struct Multiplier {
    CUTE_DEVICE Multiplier(const Work&, const Tile&, int) {}

    template <class Sums>
    CUTE_DEVICE void add(const Ring<PlainWeights>& ring, int, Sums& sums) const {
      const Operand<> inputs(ring.inputs() + sums.first_row() * kPanelWidth);
      pin(sums.values);
      cute::warpgroup_arrive();
      CUTE_UNROLL
      for (int k = 0; k < kInstructionsPerPanel; ++k) {
        if constexpr (Sums::kSwapped) {
          for (int block : {0, 1}) {
            const Operand<> weights(ring.weights() + sums.first_weight_row(block) * kStepBytes);
            Wgmma<Element, Sums::kWidth>::start(weights[k], inputs[k], sums.values[block]);
          }
        } else {
          Wgmma<Element, 2 * kHalf>::start(inputs[k], Operand<>(ring.weights())[k], &sums.values[0][0]);
        }
      }
      cute::warpgroup_commit_batch();
      await(sums.values);
    }

    template <class Sums>
    CUTE_DEVICE void finish(const Scales&, Sums&) const {}

    template <class Sums>
    CUTE_DEVICE int weight_row(const Sums& sums, int block, int i) const {
      return sums.weight_row(block, i);
    }

    template <class Sums>
    CUTE_DEVICE void store_activated(const Work& work, const Tile& tile, Sums& sums, Staging& staging) const {
      const Activated& to = work.activated;
      store_rows<kType, 1>(to.at<uint16_t>(tile.first_row) + tile.column * kHalf, to.width, work.layer.intermediate,
                           tile, sums, staging);
    }

    template <class Sums>
    CUTE_DEVICE void store_down(const Work& work, const Tile& tile, Sums& sums, Staging& staging) const {
      store_down_rows<kType>(work, tile, sums, staging);
    }
  };
};

template <class Element, Number kType>
constexpr auto run_plain = run_scheduled<PlainDecoder<kType>, PlainWeights<Element, kType>>;

void dispatch(const Layer& layer, const Call& call, Arena& arena, Launcher* launch) {
  if (call.type == Number::bf16) return run_plain<Bf16, Number::bf16>(layer, call, arena, launch);
  run_plain<Fp16, Number::fp16>(layer, call, arena, launch);
}

}  // namespace moe
