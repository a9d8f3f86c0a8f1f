// int4 weights with a scale for each row and group, times e4m3 rows with one scale each.
// The integers become e4m3 exactly, in registers, and the group scales multiply fp32 sums.

#include "sm90/formats/register_weights.cuh"
#include "sm90/library.cuh"

namespace moe {

// Eight bytes to pick from.
class Table {
 public:
  // threadIdx.y is 0. With a value that the warp agrees on, ptxas would fill a register anew for each use.
  CUTE_DEVICE explicit Table(uint64_t bytes) : low_(uint32_t(bytes) + threadIdx.y), high_(bytes >> 32) {}

  // By four nibbles. One of 8 or more gives the byte's top bit, repeated.
  CUTE_DEVICE uint32_t operator[](uint32_t nibbles) const {
    uint32_t picked;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(picked) : "r"(low_), "r"(high_), "r"(nibbles));
    return picked;
  }

 private:
  uint32_t low_, high_;
};

// A literal 2 would become a shift, on the ALU that decoding already fills. This way the FMA unit multiplies.
__constant__ uint32_t two = 2;

// Eight nibbles, each a value plus 8, as eight e4m3. No byte of either table has its top bit set, so each gives
// zero for the other's nibbles. The negative codes are all even, and are kept halved to clear that bit.
struct Int4ToE4m3 {
  const Table minus_8_to_minus_1{0xB8'C0'C4'C8'CA'CC'CE'D0 / 2}, zero_to_7{0x4E'4C'4A'48'44'40'38'00};

  CUTE_DEVICE void operator()(uint32_t nibbles, uint32_t& first, uint32_t& second) const {
    const uint32_t flipped = nibbles ^ 0x88888888;
    first = two * minus_8_to_minus_1[nibbles] + zero_to_7[flipped];
    second = two * minus_8_to_minus_1[nibbles >> 16] + zero_to_7[flipped >> 16];
  }
};

template <int max_rows>
struct Int4Groups : RegisterWeights {
  using Inputs = RowScaledInputs;
  static constexpr int kGroups = 2, kBlockK = kGroups * kGroupSize, kBlockKBytes = kBlockK / 2, kStepsPerStage = 1;
  static constexpr int kWindows = 1;
  static constexpr int kMaxRows = max_rows, kMaxSwappedRows = kMaxRows, kMaxStages = kMaxRows == kBlockM ? 3 : 4;
  static constexpr int kProducerRegisters = kMaxRows == kBlockM ? 24 : 56;  // it spills, so that the consumers don't

  struct alignas(128) Scales {
    uint8_t windows[kWindowsBytes];
    float inputs[kBlockM];  // in the last stage
  };

  struct ScaleLoader : WindowLoader<Int4Groups> {
    const int row;

    CUTE_DEVICE ScaleLoader(const Params& params, const Tile& tile, int warp)
        : WindowLoader<Int4Groups>(params, tile, warp), row(tile.source(params, threadIdx.x)) {}

    CUTE_DEVICE void copy_next(const Params& params, const Tile& tile, const Pipeline<Int4Groups>& pipeline,
                               int step) const {
      const Gemm& gemm = params.gemms[tile.is_down()];
      WindowLoader<Int4Groups>::copy_next(params, tile, pipeline, step);
      if (step == gemm.steps - 1) copy_async<float>(gemm.input_scales + row, &pipeline.scales().inputs[threadIdx.x]);
    }
  };

  // A thread has two neighbouring rows of each half. The next quad's are four further on, and so in other banks.
  class Consumer {
   public:
    CUTE_DEVICE Consumer(const Params& params, const Tile& tile, int warpgroup) {
      const Projection& like = params.layer.projections[tile.projection(0)];
      type_ = like.scales.type, byte_shift_ = like.scale_shift - (type_ == Dtype::fp32 ? 2 : 1);
      const int quad = threadIdx.x % kWarpgroup / 4;
      own_bytes_ = chunk_at<kBlockKBytes>(64 * warpgroup + quad / 4 * 8 + quad % 2 * 4 + (quad & 2), threadIdx.x % 4);
      keep(own_bytes_);
    }

    // wgmma sums fp8 products with fewer bits than fp32, so it starts from zero for every group.
    template <class Acc>
    CUTE_DEVICE void add(const Pipeline<Int4Groups>& pipeline, int step, Acc& acc) const {
      const Operand<kGroups> right(pipeline.inputs());
      const unsigned first_own = __cvta_generic_to_shared(pipeline.weights()) + own_bytes_;  // a stage is whole panels
      float products[Acc::kValues];
      auto add_products = [&](int iter) {
        await(products);
        const float2 scales = scales_of(pipeline.scales(), iter % 2, step * kBlockK + iter / 2 * kGroupSize);
        CUTE_UNROLL
        for (int i = 0; i < Acc::kValues; ++i)
          acc.values[iter % 2][i] += (i / 2 % 2 ? scales.y : scales.x) * products[i];
      };

      CUTE_UNROLL
      for (int iter = 0; iter < 2 * kGroups; ++iter) {
        const int group = iter / 2, block = iter % 2;
        uint32_t words[2][4], left[4][4];
        for (int which : {0, 1}) {
          const void* own = __cvta_shared_to_generic(first_own ^ chunk_at<kBlockKBytes>(which, 4 * group));
          load_words(static_cast<const uint8_t*>(own) + block * kHalfN * kPanelWidth, words[which]);
        }
        CUTE_UNROLL
        for (int k = 0; k < 4; ++k) {
          for (int which : {0, 1}) decode_(words[which][k], left[k][which], left[k][2 + which]);
          pin(left[k]);
        }
        if (iter > 0) add_products(iter - 1);
        pin(products);
        cute::warpgroup_arrive();
        CUTE_UNROLL
        for (int k = 0; k < 4; ++k) Wgmma<E4m3, Acc::kWidth>::start(left[k], right[4 * group + k], products, k > 0);
        cute::warpgroup_commit_batch();
      }
      add_products(2 * kGroups - 1);
    }

    template <class Acc>
    CUTE_DEVICE void finish(const Scales& scales, Acc& acc) const {
      CUTE_UNROLL
      for (int i = 0; i < Acc::kValues; ++i) {
        const float scale = scales.inputs[acc.row(i)];
        acc.values[0][i] *= scale, acc.values[1][i] *= scale;
      }
    }

    template <class Acc>
    CUTE_DEVICE int weight_row(const Acc&, int block, int i) const {
      return block * kHalfN + first() + i / 2 % 2;
    }

    // As fp32, since a row's scale spans several tiles.
    template <class Acc>
    CUTE_DEVICE void store_activated(const Params& params, const Tile& tile, int first_output, Acc& acc,
                                     Staging&) const {
      const Activated& to = params.activated;
      const int output = first_output + first(), rows = output < to.width ? tile.rows : 0;
      for_each_row(acc, rows, to.at<float>(tile.first_row) + output, to.width, [&](float* at, int i) {
        *reinterpret_cast<float2*>(at) = {acc.values[0][i], acc.values[0][i + 2]};
      });
    }

    template <class Acc>
    CUTE_DEVICE void store_down(const Params& params, const Tile& tile, Acc& acc, Staging&) const {
      uint16_t* out = params.down_rows.at(tile.n_block, tile.first_row) + first();
      for_each_row(acc, tile.rows, out, params.down_rows.row_stride, [&](uint16_t* at, int i) {
        for (int block : {0, 1}) {
          *reinterpret_cast<uint32_t*>(at + block * kHalfN) = pack(acc.values[block][i], acc.values[block][i + 2]);
        }
      });
    }

   private:
    CUTE_DEVICE int first() const { return own_bytes_ / kPanelWidth; }

    // Returns the scales of the thread's two rows at an input.
    CUTE_DEVICE float2 scales_of(const Scales& scales, int block, unsigned input) const {
      const uint8_t* window = scales.windows + (block * kHalfN + first()) * kWindow;
      const unsigned byte = (input >> byte_shift_) % kWindow;
      return {float_in(window, byte, type_), float_in(window + kWindow, byte, type_)};
    }

    Int4ToE4m3 decode_;
    unsigned own_bytes_, byte_shift_;
    Dtype type_;
  };
};

void dispatch(const Layer& layer, const Call& call, Arena& arena, Launcher* launch) {
  if (call.schedule.block_m < kBlockM) return run_as<GroupedCall<Int4Groups<kBlockM / 2>>>(layer, call, arena, launch);
  run_as<GroupedCall<Int4Groups<kBlockM>>>(layer, call, arena, launch);
}

}  // namespace moe
