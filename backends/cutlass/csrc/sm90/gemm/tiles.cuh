// What a launch of the grouped GEMM does, and how that is cut into tiles.
#pragma once

#include <cuda.h>
#include <cutlass/fast_math.h>

#include "../formats/inputs.cuh"
#include "routing.cuh"

namespace moe {

// A tile of a projection is two halves of kHalfN weight rows, times up to kBlockM sorted rows.
// The halves are a block of gate and the same one of up, or else two neighbouring blocks.
// A tall tile has up to twice as many rows, and half as many weights.
constexpr int kBlockN = 256, kHalfN = kBlockN / 2, kBlockM = 128, kShortBlockM = 32, kTallBlockM = 256;
constexpr int kConsumerWarps = 8;

template <class Weights>
constexpr bool kHasTallTiles = Weights::kMaxRows == kTallBlockM;

// What TMA copies of a projection. Of scales and zero points, a stage has a window for each weight row.
enum Part : int { kWeights, kScales, kZeroPoints };

// What one projection reads.
struct Gemm {
  const uint8_t* inputs;  // a row per token for gate and up, and the sorted rows for down
  const float* input_scales;
  int input_bytes, scale_row_stride, scale_step_stride;
  int outputs, width, steps;
  bool evicts_first;  // weights that only one tile reads
};

// What gate and up write: a row for each sorted row.
struct Activated {
  void* rows;
  float* scales;
  int width, scale_stride;

  template <class Value>
  CUTE_DEVICE Value* at(int row) const {
    return static_cast<Value*>(rows) + int64_t(row) * width;
  }
};

// Down's results for one split of its N blocks, with a row for each sorted row.
struct DownRows {
  uint16_t* start;
  int row_stride, first_n_block;

  CUTE_DEVICE uint16_t* at(int n_block, int row) const {
    return start + (n_block - first_n_block) * kBlockN + int64_t(row) * row_stride;
  }
};

// The jobs, in order. A layer has one of the first two. No tile of those sees a whole row, so rows with one scale are
// quantized by a job between.
enum JobName : int { kGateUp, kUp, kConversion, kDown };

// How far the tiles of a job have come: how many of each expert's are done, and then how many of all.
struct Progress {
  int* tiles_done;  // or null
  int tiles_per_m_block;
};

struct Job {
  int first_n_block, n_blocks;  // a launch may have none
  cutlass::FastDivmod by_n_blocks;
  Progress awaited;
  int* tiles_done;  // null unless another job awaits it

  void cover(int first, int count) { first_n_block = first, n_blocks = count, by_n_blocks = max(count, 1); }
};

struct Params {
  CUtensorMap maps[3][3];  // by part and projection
  Layer layer;
  Call call;
  SortedRouting routing;
  Job jobs[4];
  Gemm gemms[2];  // gate and up, and down
  Activated activated;
  Conversion conversion;
  DownRows down_rows;
  int* tiles_taken;
  int stages, stage_bytes, cluster_size;
};

struct Tile {
  int expert, n_block;
  int first_row, rows;  // no rows: the work is done
  int job;
  int is_alone;   // no other tile reads its weights
  int is_paired;  // the cluster's other block has the same weights

  CUTE_DEVICE bool is_down() const { return job == kDown; }
  CUTE_DEVICE int projection(int half) const { return is_down() ? 2 : half; }
  CUTE_DEVICE int first_output(int half, int half_n) const {
    return (job == kGateUp ? n_block : 2 * n_block + half) * half_n;
  }

  // Returns the row of the inputs that a row of the tile reads. Rows past the end repeat the last.
  CUTE_DEVICE int source(const Params& params, int row) const {
    const int sorted = first_row + min(row, rows - 1);
    return is_down() ? sorted : params.routing.token_of_row[sorted];
  }

  // Returns where `call.kept` has a row of the tile, which repeats the last past the end.
  CUTE_DEVICE uint16_t* kept_row(const Params& params, int row) const {
    const int64_t slot = __ldg(params.routing.slot_of_row + first_row + min(row, rows - 1));
    return static_cast<uint16_t*>(params.call.kept) + slot * (params.layer.intermediate << (job == kGateUp));
  }

  // Returns the column there of one of the tile's weight rows, or -1 past the edge.
  CUTE_DEVICE int kept_column(const Params& params, int weight_row, int half_n) const {
    const int half = weight_row / half_n, output = first_output(half, half_n) + weight_row % half_n;
    const int width = params.layer.intermediate;
    return output >= width ? -1 : job == kGateUp ? half * width + output : output;
  }
};

}  // namespace moe
