// int4, nvfp4 and mxfp4 weights, times bf16 rows.

#include "sm90/formats/nibbles.cuh"
#include "sm90/library.cuh"

namespace moe {

template <class Decoder, int max_rows>
struct DecodedNibbles : NibbleWeights {
  using Inputs = ReorderedInputs;
  using ScaleLoader = WindowLoader<DecodedNibbles>;
  static constexpr int kMaxRows = max_rows, kMaxSwappedRows = kMaxRows;
  static constexpr int kProducerRegisters = kMaxRows == kShortBlockM ? 48 : 40;
  static constexpr int kStepsPerStage = kMaxRows == kShortBlockM ? 2 : 1, kMaxStages = kMaxRows == kShortBlockM ? 2 : 6;

  struct alignas(128) Scales {
    uint8_t windows[kBlockN * kScaleWindow];
  };

  // A thread's four weight rows differ from its first by a bit for the block, and a bit for which of the two.
  // Every other quad has its two swapped, and so reads other banks.
  class Consumer {
   public:
    CUTE_DEVICE Consumer(const Params& params, const Tile& tile, int warpgroup) {
      const bool is_down = tile.is_down();
      const Projection& like = params.layer.projections[2 * is_down];
      first_ = is_down ? first_of_four(warpgroup) + is_swapped() : Inputs::source(own_pair(warpgroup), is_swapped());
      block_bit_ = is_down ? 2 : kHalfN, which_bit_ = is_down ? 1 : Inputs::source(0, 1);
      step_bytes_ = scale_byte(like, kBlockK);
      block_bytes_ = nibbles_at<kStepsPerStage>(block_bit_, 0);
      which_bytes_ = nibbles_at<kStepsPerStage>(which_bit_, 0);
      first_weights_ = nibbles_at<kStepsPerStage>(first_, threadIdx.x % 4);
      first_scale_ = first_ * kScaleWindow + scale_byte(like, threadIdx.x % 4 * 32);
      keep(first_weights_, first_scale_, block_bytes_, which_bytes_);
      for (int block : {0, 1})
        global_scales_[block] = global_scale_of(params.layer.projections[is_down ? 2 : block], tile.expert);
    }

    // The tensor cores multiply each word's weights while the next word is decoded.
    template <class Acc>
    CUTE_DEVICE void add(const Pipeline<DecodedNibbles>& pipeline, int step, Acc& acc) const {
      constexpr int kTogether = kMaxRows == kShortBlockM ? 1 : 2;  // blocks that registers hold
      const int part = unsigned(step) % kStepsPerStage;
      const Operand<2 * kStepsPerStage> right(pipeline.inputs() + 2 * part * kPanelBytes);
      const uint8_t* scales = pipeline.scales().windows + step * step_bytes_ % kScaleWindow;
      pin(acc.values);
      CUTE_UNROLL
      for (int first = 0; first < 2; first += kTogether) {
        uint32_t words[2][2][4], left[4][kTogether][2][4];
        auto load = [&](int block, int which) {
          const int bits = row_bits(block, which);
          const unsigned own = first_weights_ ^ part * kBlockKBytes ^ block * block_bytes_ ^ which * which_bytes_;
          load_words(pipeline.weights() + own, words[block][which]);
          return Decoder(
              *reinterpret_cast<const typename Decoder::Stored*>(scales + (first_scale_ ^ bits * kScaleWindow)));
        };
        const Decoder decoders[2][2] = {{load(0, 0), load(0, 1)}, {load(1, 0), load(1, 1)}};
        CUTE_UNROLL
        for (int word = 0; word < 4; ++word) {
          CUTE_UNROLL
          for (int i = 0; i < 8 * kTogether; ++i) {
            const int block = first + i / 8, pair = i / 2 % 4, which = i % 2;
            left[word][i / 8][pair / 2][i % 4] = decoders[block][which](words[block][which], word, pair);
          }
          pin(left[word]);
          cute::warpgroup_arrive();
          CUTE_UNROLL
          for (int i = 0; i < 2 * kTogether; ++i) {
            const int k = i / kTogether, block = i % kTogether;
            Wgmma<Bf16, Acc::kWidth>::start(left[word][block][k], right[2 * word + k], acc.values[first + block]);
          }
          if (kTogether == 1 || word == 3) cute::warpgroup_commit_batch();
          if (kTogether == 1) cute::warpgroup_wait<1>();
        }
      }
      await(acc.values);
    }

    template <class Acc>
    CUTE_DEVICE void finish(const Scales&, Acc& acc) const {
      const float gains[] = {Decoder::kGain * global_scales_[0], Decoder::kGain * global_scales_[1]};
      CUTE_UNROLL
      for (int i = 0; i < Acc::kValues; ++i) acc.values[0][i] *= gains[0], acc.values[1][i] *= gains[1];
    }

    template <class Acc>
    CUTE_DEVICE int weight_row(const Acc&, int block, int i) const {
      return first_ ^ row_bits(block, i / 2 % 2);
    }

    // Eight lanes fill a sector. Past the edge, a row holds activate(0) = 0.
    template <class Acc>
    CUTE_DEVICE void store_activated(const Params& params, const Tile& tile, Acc& acc, Staging&) const {
      uint16_t* out =
          params.activated.at<uint16_t>(tile.first_row) + tile.n_block * kHalfN + 2 * own_pair(acc.warpgroup);
      for_each_row(acc, tile.rows, out, params.activated.width,
                   [&](uint16_t* at, int i) { *reinterpret_cast<uint32_t*>(at) = in_order(acc.values[0] + i); });
    }

    // Eight lanes fill two sectors.
    template <class Acc>
    CUTE_DEVICE void store_down(const Params& params, const Tile& tile, Acc& acc, Staging&) const {
      uint16_t* out = params.down_rows.at(tile.n_block, tile.first_row) + first_of_four(acc.warpgroup);
      for_each_row(acc, tile.rows, out, params.down_rows.row_stride, [&](uint16_t* at, int i) {
        *reinterpret_cast<uint2*>(at) = {in_order(acc.values[0] + i), in_order(acc.values[1] + i)};
      });
    }

   private:
    static CUTE_DEVICE int quad() { return threadIdx.x % kWarpgroup / 4; }
    static CUTE_DEVICE int is_swapped() { return quad() % 2; }

    // Of down, a thread computes four neighbours. Of gate and up, it computes one pair of down's reordered inputs.
    static CUTE_DEVICE int first_of_four(int warpgroup) { return 4 * (32 * warpgroup + quad()); }
    static CUTE_DEVICE int own_pair(int warpgroup) {
      return 32 * warpgroup + quad() / 8 * 8 + quad() % 2 * 4 + quad() % 8 / 2;
    }

    static CUTE_DEVICE uint32_t in_order(const float* first) {
      return __byte_perm(pack(Dtype::bf16, first[0], first[2]), 0, is_swapped() ? 0x1032 : 0x3210);
    }

    CUTE_DEVICE int row_bits(int block, int which) const { return block * block_bit_ | which * which_bit_; }

    int first_, block_bit_, which_bit_;
    unsigned first_weights_, block_bytes_, which_bytes_, first_scale_, step_bytes_;
    float global_scales_[2];
  };
};

template <class Decoder>
void run_decoded(const Layer& layer, const Call& call, Arena& arena, Launcher* launch) {
  if (call.schedule.block_m > kShortBlockM) {
    return run_as<GroupedCall<DecodedNibbles<Decoder, kBlockM>>>(layer, call, arena, launch);
  }
  run_scheduled<Decoder, DecodedNibbles<Decoder, kShortBlockM>>(layer, call, arena, launch);
}

void dispatch(const Layer& layer, const Call& call, Arena& arena, Launcher* launch) {
  if (layer.format == Format::nvfp4) return run_decoded<Nvfp4Decoder>(layer, call, arena, launch);
  if (layer.format == Format::mxfp4) return run_decoded<Mxfp4Decoder>(layer, call, arena, launch);
  run_decoded<Int4Decoder>(layer, call, arena, launch);
}

}  // namespace moe
