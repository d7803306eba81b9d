// Copies tokens' rows into boxes with cp.async: a warp moves four lines of 128 bytes in a round.
#pragma once
#include "wgmma.cuh"

// The token of one of the 32 rows from `skip` on, laid out for `in_round`. Past the last row its token
// repeats: that is cheaper than a mask, and such rows are either not stored or multiplied by zeros.
INLINE int load_token(const int* tokens, int rows, int skip) {
  const int lane = lane_index();
  return rows ? __ldg(element(tokens, min(skip + lane % 8 * 4 + lane / 8, rows - 1))) : 0;
}

// Of values laid out as those tokens, the one for the row that this lane helps to copy in one of eight rounds.
INLINE u32 in_round(u32 value, int round) { return __shfl_sync(~0u, value, round, 8); }

// Where a lane reads and writes in each round.
struct LanePlace {
  u32 piece, in_box;

  INLINE LanePlace() {
    const int line = lane_index() / 8;
    piece = lane_index() % 8;
    in_box = line * 128 + (piece ^ line) * 16;
  }

  // Zeros unless `real`, and then `from` is not read.
  INLINE void copy(u32 box, int round, const uint4* from, bool real) const {
    copy_16_bytes_or_zero(box + (in_box ^ round % 2 * 64) + round * 512, from, real);
  }
};
