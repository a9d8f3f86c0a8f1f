// Weights of 4, 8 or 12 bits, decoded in registers, times bf16 or fp16 rows.

#include <algorithm>

#include "sm90/formats/register_weights.cuh"
#include "sm90/formats/staged_stores.cuh"
#include "sm90/library.cuh"

namespace moe {

template <int max_rows>
struct DecodedWeights : RegisterWeights {
  using Decoder = DecoderOf<kType>;
  using Inputs = ReorderedInputs;
  using ScaleLoader = WindowLoader<DecodedWeights>;
  static constexpr bool kIsShort = max_rows == kShortBlockM, kIsTall = max_rows == kTallBlockM, kTakesTurns = kIsTall;
  using Staging = std::conditional_t<kIsTall, moe::Staging, RegisterWeights::Staging>;
  static constexpr int kMaxRows = max_rows, kMaxSwappedRows = kMaxRows, kHalfN = moe::kHalfN / (kIsTall ? 2 : 1);
  static constexpr int kProducerRegisters = kIsShort ? 48 : kIsTall ? 72 : 40, kRowsPerShape = kIsTall ? 64 : 32;
  static constexpr int kStepsPerStage = kIsShort ? kPanelWidth / kBlockKBytes : 1;
  static constexpr int kMaxStages = kIsShort ? 2 : kIsTall ? 4 : kHasExponents ? 5 : kWeightBits == 8 ? 3 : 4;
  static constexpr int kWindows = kGroupScales + kTakesZeroPoints;
  static constexpr int kWindow = kHasExponents ? kStepsPerStage * kBlockK / 2 : RegisterWeights::kWindow;
  static constexpr int kWindowsBytes = 2 * kHalfN * kWindow;
  static constexpr bool kStreamsWindows = kHasExponents && kIsShort;

  struct alignas(128) Scales {
    uint8_t windows[std::max(kWindows * kWindowsBytes, 1)];
  };

  // A thread's four weight rows differ from its first by a bit for the block, and a bit for which of the two.
  // Every other quad has its two swapped, and so reads other banks. In a tall tile a thread has one row of each block,
  // which is odd in every other quad.
  class Consumer {
   public:
    CUTE_DEVICE Consumer(const Params& params, const Tile& tile, int warpgroup) {
      const bool is_down = tile.is_down();
      const Projection& like = params.layer.projections[2 * is_down];
      if constexpr (kIsTall) {
        const int natural = 32 * warpgroup + quad(), input = 32 * warpgroup + zipped_output(quad());
        first_ = is_down ? natural : Inputs::source(input / 2, input % 2), block_bit_ = which_bit_ = kHalfN;
      } else {
        first_ = is_down ? first_of_four(warpgroup) + is_swapped() : Inputs::source(own_pair(warpgroup), is_swapped());
        block_bit_ = is_down ? 2 : kHalfN, which_bit_ = is_down ? 1 : Inputs::source(0, 1);
      }
      scale_shift_ = like.scale_shift, scale_bytes_ = like.scales.column_bytes, scale_type_ = like.scales.type;
      has_zero_points_ = has_zero_points(params.layer);
      block_bytes_ = chunk_at<kRowBytes>(block_bit_, 0), which_bytes_ = chunk_at<kRowBytes>(which_bit_, 0);
      first_weights_ = chunk_at<kRowBytes>(first_, threadIdx.x % 4 * kChunks);
      const unsigned own_group = threadIdx.x % 4 * kLaneValues >> scale_shift_;
      first_scale_ = first_ * kWindow + own_group * scale_bytes_;
      first_zero_point_ = kWindowsBytes + first_ * kWindow + own_group;
      keep(first_weights_, first_scale_, block_bytes_, which_bytes_);
      for (int block : {0, 1})
        global_scales_[block] = global_scale_of(params.layer.projections[is_down ? 2 : block], tile.expert);
    }

    // A thread has a run of each row. The tensor cores multiply each eight while the next are decoded.
    template <class Acc>
    CUTE_DEVICE void add(const Pipeline<DecodedWeights>& pipeline, int step, Acc& acc) const {
      constexpr int kTogether = kIsShort ? 1 : kOperands;  // that registers hold
      const int part = unsigned(step) % kStepsPerStage;
      const Operand<kPanels * kStepsPerStage> right(pipeline.inputs() + kPanels * part * kPanelBytes);
      const unsigned group = step * kBlockK >> scale_shift_;
      pin(acc.values);
      CUTE_UNROLL
      for (int first = 0; first < kOperands; first += kTogether) {
        uint32_t words[2][2][4], left[kEights][kTogether][2][4];
        auto decoder_of = [&](int block, int which) {
          const unsigned row = row_bits(block, which) * kWindow;
          return Decoder(Group{pipeline.scales().windows, group * scale_bytes_ % kWindow + (first_scale_ ^ row),
                               group % kWindow + (first_zero_point_ ^ row), scale_type_, has_zero_points_});
        };
        const Decoder decoders[2][2] = {{decoder_of(0, 0), decoder_of(0, 1)}, {decoder_of(1, 0), decoder_of(1, 1)}};
        CUTE_UNROLL
        for (int eight = 0; eight < kEights; ++eight) {
          CUTE_UNROLL
          for (int i = 0; i < 8 * kTogether; ++i) {
            const int block = first + i / 8, n = 4 * eight + i / 2 % 4, which = i % 2;
            if (n % kChunkPairs == 0) {
              const unsigned chunk = part * kBlockKBytes ^ n / kChunkPairs * 16;
              const unsigned own = first_weights_ ^ chunk ^ block * block_bytes_ ^ which * which_bytes_;
              load_words(pipeline.weights() + own, words[block][which]);
            }
            left[eight][i / 8][i / 4 % 2][i % 4] = decoders[block][which](words[block][which], n % kChunkPairs);
          }
          pin(left[eight]);
          if (kTakesTurns && eight == 0) await_turn(acc.warpgroup);
          cute::warpgroup_arrive();
          CUTE_UNROLL
          for (int i = 0; i < 2 * kTogether; ++i) {
            const int k = i / kTogether, block = i % kTogether;
            if constexpr (kIsTall) {
              Wgmma<Half, Acc::kWidth>::start(left[eight][block][k], right[2 * eight + k], acc);
            } else {
              Wgmma<Half, Acc::kWidth>::start(left[eight][block][k], right[2 * eight + k], acc.values[first + block]);
            }
          }
          if (kIsShort || eight == kEights - 1) cute::warpgroup_commit_batch();
          if (kIsShort) cute::warpgroup_wait<1>();
        }
      }
      if (kTakesTurns) pass_turn(acc.warpgroup);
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
      return first_ ^ row_bits(block, Acc::first_in_weight_row(i) / 2);
    }

    // No two of a thread's values are neighbours there.
    template <class Acc>
    CUTE_DEVICE void store_kept(const Params& params, const Tile& tile, Acc& acc, Staging&) const {
      constexpr int kRows = Acc::kLeftRows;
      int columns[2 * kRows];
      CUTE_UNROLL
      for (int n = 0; n < 2 * kRows; ++n) {
        columns[n] = tile.kept_column(params, weight_row(acc, n / kRows, n % kRows * 2), kHalfN);
      }
      CUTE_UNROLL
      for (int i = 0; i < Acc::kValues; ++i) {
        if (Acc::first_in_weight_row(i) > 0) continue;
        uint16_t* row = tile.kept_row(params, acc.row(i));
        CUTE_UNROLL
        for (int n = 0; n < 2 * kRows; ++n) {
          const uint16_t value = pack(acc.values[n / kRows][i + n % kRows * 2], 0.f);
          if (acc.row(i) < tile.rows && columns[n] >= 0) row[columns[n]] = value;
        }
      }
    }

    // Past the edge, a row holds activate(0) = 0.
    template <class Acc>
    CUTE_DEVICE void store_activated(const Params& params, const Tile& tile, int output, Acc& acc,
                                     Staging& staging) const {
      uint16_t* corner = params.activated.at<uint16_t>(tile.first_row) + output;
      if constexpr (kIsTall) {
        store_tall<true>(corner, params.activated.width, tile, acc.values[0], acc.warpgroup, staging);
      } else {  // eight lanes fill a sector
        for_each_row(acc, tile.rows, corner + 2 * own_pair(acc.warpgroup), params.activated.width,
                     [&](uint16_t* at, int i) { *reinterpret_cast<uint32_t*>(at) = in_order(acc.values[0] + i); });
      }
    }

    template <class Acc>
    CUTE_DEVICE void store_down(const Params& params, const Tile& tile, Acc& acc, Staging& staging) const {
      const DownRows& to = params.down_rows;
      if constexpr (kIsTall) {  // an N block is two tiles
        uint16_t* corner = to.at(tile.n_block / 2, tile.first_row) + tile.n_block % 2 * 2 * kHalfN;
        for (int block : {0, 1}) {
          store_tall<false>(corner + block * kHalfN, to.row_stride, tile, acc.values[block], acc.warpgroup, staging);
        }
      } else {  // eight lanes fill two sectors
        uint16_t* out = to.at(tile.n_block, tile.first_row) + first_of_four(acc.warpgroup);
        for_each_row(acc, tile.rows, out, to.row_stride, [&](uint16_t* at, int i) {
          *reinterpret_cast<uint2*>(at) = {in_order(acc.values[0] + i), in_order(acc.values[1] + i)};
        });
      }
    }

   private:
    static constexpr int kRowBytes = kStepsPerStage * kBlockKBytes, kChunks = kLaneValues / kChunkValues;
    static constexpr int kEights = kLaneValues / 8, kPanels = 2 * kBlockK / kPanelWidth;
    static constexpr int kOperands = kHalfN / 64;  // of 64 weight rows, that a warpgroup decodes

    static CUTE_DEVICE int quad() { return threadIdx.x % kWarpgroup / 4; }
    static CUTE_DEVICE int is_swapped() { return quad() % 2; }

    // Of down, a thread computes four neighbours. Of gate and up, it computes one pair of down's reordered inputs.
    static CUTE_DEVICE int first_of_four(int warpgroup) { return 4 * (32 * warpgroup + quad()); }
    static CUTE_DEVICE int own_pair(int warpgroup) {
      return 32 * warpgroup + quad() / 8 * 8 + quad() % 2 * 4 + quad() % 8 / 2;
    }

    static CUTE_DEVICE uint32_t in_order(const float* first) {
      return __byte_perm(pack(first[0], first[2]), 0, is_swapped() ? 0x1032 : 0x3210);
    }

    CUTE_DEVICE int row_bits(int block, int which) const { return block * block_bit_ | which * which_bit_; }

    int first_, block_bit_, which_bit_;
    unsigned first_weights_, block_bytes_, which_bytes_, first_scale_, first_zero_point_, scale_shift_, scale_bytes_;
    Dtype scale_type_;
    bool has_zero_points_;
    float global_scales_[2];
  };
};

// A stage of a short tile has 256 weights of 4 bits, whose fp32 scales overflow a window if groups have 32.
bool fits_short_tiles(const Layer& layer) {
  using Short = DecodedWeights<kShortBlockM>;
  auto fits = [&](int projection) {
    const int groups = Short::kStepsPerStage * Short::kBlockK >> layer.projections[projection].scale_shift;
    return groups * bytes_of(ScaleGather::group_scale_type(layer, projection)) <= RegisterWeights::kWindow;
  };
  return !kGroupScales || kHasExponents || (fits(0) && fits(2));
}

void dispatch(const Layer& layer, const Call& call, Arena& arena, Launcher* launch) {
  if (call.schedule.block_m <= kShortBlockM && fits_short_tiles(layer)) {
    return run_scheduled<DecodedWeights<kShortBlockM>>(layer, call, arena, launch);
  }
  if constexpr (kHasExponents) {  // with the others' steps of 128, only two tall stages would fit
    using Tall = DecodedWeights<kTallBlockM>;
    if (call.schedule.block_m == Tall::kMaxRows) return run_scheduled<Tall>(layer, call, arena, launch);
  }
  run_scheduled<DecodedWeights<kBlockM>>(layer, call, arena, launch);
}

}  // namespace moe
