// The epilogue that only writes a staged strip: as it is, or added to a matrix in 16 bits or FP32.
#pragma once
#include "pipeline.cuh"

// Where the staged row `row` keeps its byte `byte`.
template <int ROW_BYTES>
INLINE u32 staged(u32 staging, u32 row, u32 byte) {
  return staging + row * ROW_BYTES + (byte ^ row % 8 * 16);
}

// The output has rows of PITCH elements. Each half of the strip takes HALF_STEPS steps.
template <int PITCH, bool TRANSPOSE, bool ADD, int HALF_STEPS, bool FP32 = false>
struct Store {
  static constexpr bool TRANSPOSED = TRANSPOSE;
  static constexpr int STEPS = HALF_STEPS;
  static constexpr int ROW_BYTES = TRANSPOSE ? 128 : 256;
  static constexpr int PER_LANE = FP32 ? 4 : 8;  // elements, which make 16 bytes of output
  static constexpr int LANES_PER_ROW = ROW_BYTES / 2 / PER_LANE;
  static constexpr int ROWS_PER_STEP = STAGING_BYTES / ROW_BYTES / STEPS;

  i64 corner;          // of the warp's part, in elements
  int rows, columns;   // that the output has from there on

  struct Fetched {};
  static INLINE void prefetch(const Arguments&, Tile) {}
  INLINE Fetched fetch(const Arguments&, u32, bool) const { return {}; }

  template <class Multiply>
  INLINE void run(const Arguments& args, u32 staging, u32 step, Fetched&, Multiply multiply) {
    multiply(0);
    constexpr int AT_ONCE = 32 / LANES_PER_ROW;
    const u32 half = step / STEPS, own_column = lane_index() % LANES_PER_ROW * PER_LANE;
    const u32 first = step % STEPS * ROWS_PER_STEP + lane_index() / LANES_PER_ROW;
    const int row = first + (TRANSPOSE ? 128 * half : 0), column = own_column + (TRANSPOSE ? 0 : 128 * half);
    const int rows_left = column < columns ? rows - row : 0;
    const i64 at = corner + i64(row) * PITCH + column;
    constexpr int COUNT = ROWS_PER_STEP / AT_ONCE;
    uint4 values[COUNT];
    UNROLL for (int i = 0; i < COUNT; ++i) {
      const u32 from = staged<ROW_BYTES>(staging, first + i * AT_ONCE, 2 * own_column);
      values[i] = FP32 ? load_shared_8_bytes(from) : load_shared(from);
    }
    UNROLL for (int slice = 1; slice < 4; ++slice) multiply(slice);
    UNROLL for (int i = 0; i < COUNT; ++i) {
      const i64 to = at + i64(i * AT_ONCE) * PITCH;
      if constexpr (FP32) {
        add_global_if((float*)args.out + to, unpack(values[i].x), unpack(values[i].y), i * AT_ONCE < rows_left);
      } else if constexpr (ADD) {
        add_global_if((u16*)args.out + to, values[i], i * AT_ONCE < rows_left);
      } else {
        store_global_if((u16*)args.out + to, values[i], i * AT_ONCE < rows_left);
      }
    }
  }
};
