// int4 weights with a scale for each row and group, times e4m3 rows with one scale each.
// The integers become e4m3 exactly, in registers, and the group scales multiply fp32 sums.

#include "sm90/layer.cuh"
#include "sm90/nibbles.cuh"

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

template <int most_rows>
struct Int4Groups : NibbleWeights {
  using Inputs = RowScaledInputs;
  static constexpr int kGroups = 2, kStep = kGroups * kGroup, kStepBytes = kStep / 2, kStepsPerStage = 1;
  static constexpr int kMostRows = most_rows, kMostStages = kMostRows == kRows ? 3 : 4, kScaleWindow = 0;
  static constexpr int kLoaderRegisters = kMostRows == kRows ? 24 : 56;  // it spills, so that the widest sums don't

  struct alignas(16) Scales {
    uint32_t weights[kGroups][2][kHalf];  // of which 16-bit scales fill half
    float inputs[kRows];                  // in the last stage
  };

  // The weights' scales lie as [experts, groups, outputs]. Each warp copies those of one group and half.
  class ScaleLoader {
   public:
    CUTE_DEVICE ScaleLoader(const Work& work, const Tile& tile, int warp)
        : of_(work.layer.matrices[tile.matrix(warp % 2)]), group_(warp / 2), row_(tile.source(work, threadIdx.x)) {
      const int first = tile.first_output(warp % 2), outputs = work.gemms[tile.is_down()].outputs;
      of_half_ = advanced(of_.scales + tile.expert * of_.scale_expert_bytes, first, of_.scale_output_bytes);
      half_bytes_ = min(outputs - first, kHalf) * int(of_.scale_output_bytes);
    }

    CUTE_DEVICE void copy_next(const Work& work, const Tile& tile, const Ring<Int4Groups>& ring, int step) const {
      const Gemm& gemm = work.gemms[tile.is_down()];
      const int input = step * kStep + group_ * kGroup, byte = threadIdx.x % 32 * 16;
      copy_async<uint4>(advanced(of_half_, input >> of_.scale_shift, of_.scale_input_bytes) + byte,
                        ring.scales().weights[0][0] + 4 * threadIdx.x, byte < (input < gemm.width ? half_bytes_ : 0));
      if (step == gemm.steps - 1) copy_async<float>(gemm.input_scales + row_, &ring.scales().inputs[threadIdx.x]);
    }

   private:
    const Matrices& of_;
    const int group_, row_;
    const uint8_t* of_half_;
    int half_bytes_;
  };

  template <class Function>
  static CUTE_DEVICE void with_sums(int rows, Function work) {
    with_swapped_sums<kMostRows>(rows, work);
  }

  // A thread has two neighbouring rows of each half. The next quad's are four further on, and so in other banks.
  class Multiplier {
   public:
    CUTE_DEVICE Multiplier(const Work& work, const Tile& tile, int warpgroup)
        : type_(work.layer.matrices[tile.matrix(0)].scale_type) {
      const int quad = threadIdx.x % kWarpgroup / 4;
      own_bytes_ = nibbles_at<kGroups>(64 * warpgroup + quad / 4 * 8 + quad % 2 * 4 + (quad & 2), threadIdx.x % 4);
      keep(own_bytes_);
    }

    // wgmma sums fp8 products with fewer bits than fp32, so it starts from zero for every group.
    template <class Sums>
    CUTE_DEVICE void add(const Ring<Int4Groups>& ring, int, Sums& sums) const {
      const Operand<kGroups> right(ring.inputs());
      const unsigned first_own = __cvta_generic_to_shared(ring.weights()) + own_bytes_;  // a stage is whole panels
      float products[Sums::kValues];
      auto add_products = [&](int turn) {
        await(products);
        const float2 scales = scales_of(ring.scales().weights[turn / 2][turn % 2]);
        CUTE_UNROLL
        for (int i = 0; i < Sums::kValues; ++i)
          sums.values[turn % 2][i] += (i / 2 % 2 ? scales.y : scales.x) * products[i];
      };

      CUTE_UNROLL
      for (int turn = 0; turn < 2 * kGroups; ++turn) {
        const int group = turn / 2, block = turn % 2;
        uint32_t words[2][4], left[4][4];
        for (int which : {0, 1}) {
          const void* own = __cvta_shared_to_generic(first_own ^ nibbles_at<kGroups>(which, 4 * group));
          load_words(static_cast<const uint8_t*>(own) + block * kHalf * kPanelWidth, words[which]);
        }
        CUTE_UNROLL
        for (int k = 0; k < 4; ++k) {
          for (int which : {0, 1}) decode_(words[which][k], left[k][which], left[k][2 + which]);
          pin(left[k]);
        }
        if (turn > 0) add_products(turn - 1);
        pin(products);
        cute::warpgroup_arrive();
        CUTE_UNROLL
        for (int k = 0; k < 4; ++k) Wgmma<E4m3, Sums::kWidth>::start(left[k], right[4 * group + k], products, k > 0);
        cute::warpgroup_commit_batch();
      }
      add_products(2 * kGroups - 1);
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
      return block * kHalf + first() + i / 2 % 2;
    }

    // As fp32, since a row's scale spans several tiles.
    template <class Sums>
    CUTE_DEVICE void store_activated(const Work& work, const Tile& tile, Sums& sums, Staging&) const {
      const Activated& to = work.activated;
      const int output = tile.column * kHalf + first(), rows = output < to.width ? tile.rows : 0;
      for_each_row(sums, rows, to.at<float>(tile.first_row) + output, to.width, [&](float* at, int i) {
        *reinterpret_cast<float2*>(at) = {sums.values[0][i], sums.values[0][i + 2]};
      });
    }

    template <class Sums>
    CUTE_DEVICE void store_down(const Work& work, const Tile& tile, Sums& sums, Staging&) const {
      uint16_t* out = work.down_rows.at(tile.column, tile.first_row) + first();
      CUTE_UNROLL
      for (int block = 0; block < 2; ++block) {
        for_each_row(sums, tile.rows, out + block * kHalf, work.down_rows.row_stride, [&](uint16_t* at, int i) {
          *reinterpret_cast<uint32_t*>(at) = pack(work.call.type, sums.values[block][i], sums.values[block][i + 2]);
        });
      }
    }

   private:
    CUTE_DEVICE int first() const { return own_bytes_ / kPanelWidth; }

    // It has no branch, which would come between the tensor cores' instructions.
    CUTE_DEVICE float2 scales_of(const uint32_t (&half)[kHalf]) const {
      const bool is_wide = type_ == Number::fp32;
      const uint32_t* words = half + (first() >> !is_wide);
      const float2 wide{as<float>(words[0]), as<float>(words[is_wide])}, narrow = unpack(type_, as<uint32_t>(wide.x));
      return is_wide ? wide : narrow;
    }

    Int4ToE4m3 decode_;
    unsigned own_bytes_;
    Number type_;
  };
};

void dispatch(const Layer& layer, const Call& call, Arena& arena, Launcher* launch) {
  if (call.schedule.tile_rows < kRows) return run_as<GroupedCall<Int4Groups<kRows / 2>>>(layer, call, arena, launch);
  run_as<GroupedCall<Int4Groups<kRows>>>(layer, call, arena, launch);
}

}  // namespace moe
