// Sums each token's rows, in small steps between the stages of a product. This work only moves memory and the
// product mostly multiplies, so together they take little longer than the product alone.
#pragma once
#include "ptx.cuh"

constexpr int INVALID_ROW = -2;

struct CombineArguments {
  const u16* values;
  const int* rows;
  u16* out;
  int num_tokens;
  int period;  // stages of the product for each step
};

// A warp takes one token at a time, and a step adds 256 columns of up to four of its rows. A step spans two stages:
// the first finds the rows and sends for them from DRAM, the second reads them from L2.
template <int PITCH, int CHOICES>
struct Combine {
  static constexpr int BATCHES = ceil_div(CHOICES, 4), AT_ONCE = ceil_div(CHOICES, BATCHES);
  static constexpr int STEPS = BATCHES * ceil_div(PITCH, 256);  // for each token
  u32 token, step = 0;
  int stage = 0;
  int own_row;  // lane i holds the step's i-th row
  float sums[8];

  struct Fetched {
    int row;
    uint4 values[AT_ONCE];
  };

  INLINE Combine(int warp) : token(blockIdx.x * 8 + warp) {}

  INLINE int first_column() const { return step / BATCHES * 256; }
  INLINE int column() const { return first_column() + 8 * lane_index(); }
  INLINE bool inside() const { return PITCH % 256 == 0 || column() < PITCH; }

  INLINE Fetched fetch(const CombineArguments& args) const {
    Fetched fetched;
    const int choice = step % BATCHES * AT_ONCE + lane_index() % 4;
    const bool busy = token < args.num_tokens;
    fetched.row = -1;
    if (busy && stage == 0 && lane_index() % 4 < AT_ONCE && choice < CHOICES) {
      fetched.row = __ldg(args.rows + token * CHOICES + choice);
    }
    if (busy && stage == 1) {
      UNROLL for (int i = 0; i < AT_ONCE; ++i) {
        const int row = __shfl_sync(~0u, own_row, i);
        fetched.values[i] = row == INVALID_ROW ? uint4{~0u, ~0u, ~0u, ~0u} : uint4{};  // NaNs or zeros
        load_once_if(fetched.values[i], row_of<PITCH>(args.values + column(), row), row >= 0 && inside());
      }
    }
    return fetched;
  }

  INLINE void advance(const CombineArguments& args, Fetched& fetched, int period) {
    if (token >= args.num_tokens) return;
    if (stage == 0) {
      own_row = fetched.row;
      const int bytes = 2 * min(PITCH - first_column(), 256);
      if (!LINE_PREFETCH && own_row >= 0 && lane_index() < 4) {
        prefetch_bytes(row_of<PITCH>(args.values + first_column(), own_row), bytes);
      }
      if (LINE_PREFETCH && own_row >= 0 && lane_index() / 4 * 64 < bytes) {
        prefetch_line(row_of<PITCH>(args.values + first_column(), own_row) + lane_index() / 4 * 32);
      }
    } else if (stage == 1) {
      add(args, fetched);
    }
    if (++stage >= period) stage = 0;
  }

  INLINE void add(const CombineArguments& args, Fetched& fetched) {
    UNROLL for (int j = 0; j < 4; ++j) {
      if (step % BATCHES == 0) sums[2 * j] = sums[2 * j + 1] = 0;
      UNROLL for (int i = 0; i < AT_ONCE; ++i) {
        const float2 pair = unpack(word(fetched.values[i], j));
        sums[2 * j] += pair.x;
        sums[2 * j + 1] += pair.y;
      }
    }
    if (step % BATCHES == BATCHES - 1) {
      uint4 result;
      UNROLL for (int j = 0; j < 4; ++j) word(result, j) = pack(sums[2 * j], sums[2 * j + 1]);
      store_global_if(args.out + u64(token) * PITCH + column(), result, inside());
    }
    if (++step == STEPS) {
      step = 0;
      token += gridDim.x * 8;
    }
  }

  INLINE void finish(const CombineArguments& args) {
    NO_UNROLL while (token < args.num_tokens) {
      Fetched fetched = fetch(args);
      advance(args, fetched, 2);
    }
  }
};

template <int PITCH>
struct Combine<PITCH, 0> {
  INLINE Combine(int) {}
  INLINE int fetch(const CombineArguments&) const { return 0; }
  INLINE void advance(const CombineArguments&, int, int) {}
  INLINE void finish(const CombineArguments&) {}
};
