// What the sort hands to the GEMM and to `combine`.
#pragma once

#include "../ptx/basics.cuh"

namespace moe {

struct alignas(8) Term {
  int row;  // -1 for a slot that is skipped
  float weight;
};

// An expert's sorted rows, which are cut into M blocks as tall as the tiles.
struct alignas(16) ExpertRows {
  int expert, first_row, rows, first_block;
};

struct alignas(8) Totals {
  int rows, m_blocks;
};

// Returns cdiv(rows, block_m), where block_m is a power of two.
CUTE_DEVICE int m_blocks_of(int rows, int block_m) { return (rows + block_m - 1) >> (__ffs(block_m) - 1); }

// The slots in the order of their experts. The order within an expert varies, which no row's result depends on.
// With the ids {{2, 0}, {2, -1}, {0, 2}} and block_m = 2, it may be:
//   token_of_row     0 2 | 0 1 2                          expert 0's rows, then expert 2's
//   terms[].row      2 0 | 3 -1 | 1 4                     token by token
//   expert_of_block  {0, 0, 2, 0} {2, 2, 3, 1} {2, 2, 3, 1}
//   totals           5 rows in 3 M blocks
struct SortedRouting {
  Totals* totals;
  ExpertRows* expert_of_block;
  int* token_of_row;
  float* weight_of_row;  // null unless the routing weights multiply the inputs
  int* slot_of_row;      // null unless the call keeps something
  Term* terms;           // of each slot
  int* counters;         // zeroed here for the launches that follow
  int counter_count;
};

}  // namespace moe
