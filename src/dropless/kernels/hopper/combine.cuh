// Sums each token's rows, in small steps between the stages of a product. This work only moves memory and the
// product mostly multiplies, so together they take little longer than the product alone.
#pragma once
#include "ptx.cuh"

constexpr int INVALID_ROW = -2;

struct CombineArguments {
  const uint4* values;
  const int* rows;
  uint4* out;
  u32 num_tokens;
  int period;  // stages of the product for each step
};

// A warp takes one token at a time, and a step adds 256 columns of up to four of its rows. A step spans two stages,
// so that nothing is used in the stage that asks for it: the first has the rows brought into L2 and adds the last
// step's, the second loads them and finds the next step's.
template <int PITCH, int CHOICES>
struct Combine {
  static constexpr int BATCHES = ceil_div(CHOICES, 4), AT_ONCE = ceil_div(CHOICES, BATCHES);
  static constexpr int STEPS = BATCHES * ceil_div(PITCH, 256);  // for each token

  struct Place {
    u32 token, step;
    INLINE int column(int lane) const { return step / BATCHES * 256 + 8 * lane; }
    INLINE bool inside(int lane) const { return PITCH % 256 == 0 || column(lane) < PITCH; }
  };
  Place place, loaded = {~0u, 0};  // of `rows`, and of `values`
  int stage = 0;
  int rows[AT_ONCE];
  uint4 values[AT_ONCE];
  float sums[8];

  INLINE Combine(const CombineArguments& args, int warp) : place{blockIdx.x * 8 + warp, 0} { find_rows(args); }

  INLINE bool busy(const CombineArguments& args) const { return min(place.token, loaded.token) < args.num_tokens; }

  INLINE void advance(const CombineArguments& args, int period) {
    if (stage == 0 && busy(args)) {
      int row = rows[0];
      UNROLL for (int i = 1; i < AT_ONCE; ++i) row = lane_index() % 4 == i ? rows[i] : row;
      const int lane = lane_index() & ~3;  // four lanes' columns make 64 bytes
      const uint4* from = element(args.values, piece_at<PITCH>(row, place.column(lane)));
      prefetch_line_if(from, row >= 0 & place.inside(lane));
      add(args);
    } else if (stage == 1 && busy(args)) {
      load(args);
    }
    if (++stage >= period) stage = 0;
  }

  INLINE void finish(const CombineArguments& args) {
    if (stage > 1) stage = 0;
    NO_UNROLL while (busy(args)) advance(args, 2);
  }

  INLINE void find_rows(const CombineArguments& args) {
    const int first = place.step % BATCHES * AT_ONCE;
    UNROLL for (int i = 0; i < AT_ONCE; ++i) {
      const bool real = place.token < args.num_tokens && (CHOICES % AT_ONCE == 0 || first + i < CHOICES);
      rows[i] = real ? __ldg(element(args.rows, place.token * CHOICES + first) + i) : -1;
    }
  }

  INLINE void load(const CombineArguments& args) {
    const int column = place.column(lane_index());
    UNROLL for (int i = 0; i < AT_ONCE; ++i) {
      values[i] = rows[i] == INVALID_ROW ? uint4{~0u, ~0u, ~0u, ~0u} : uint4{};  // NaNs or zeros
      const uint4* from = element(args.values, piece_at<PITCH>(rows[i], column));
      load_once_if(values[i], from, rows[i] >= 0 && place.inside(lane_index()));
    }
    loaded = place;
    place = place.step + 1 < STEPS ? Place{place.token, place.step + 1} : Place{place.token + gridDim.x * 8, 0};
    find_rows(args);
  }

  INLINE void add(const CombineArguments& args) {
    uint4 result;
    UNROLL for (int j = 0; j < 4; ++j) {
      if (loaded.step % BATCHES == 0) sums[2 * j] = sums[2 * j + 1] = 0;
      UNROLL for (int i = 0; i < AT_ONCE; ++i) {
        const float2 pair = unpack(word(values[i], j));
        sums[2 * j] += pair.x;
        sums[2 * j + 1] += pair.y;
      }
      word(result, j) = pack(sums[2 * j], sums[2 * j + 1]);
    }
    const bool whole = loaded.step % BATCHES == BATCHES - 1 && loaded.token < args.num_tokens;
    uint4* out = element(args.out, piece_at<PITCH>(loaded.token, loaded.column(lane_index())));
    store_global_if(out, result, whole && loaded.inside(lane_index()));
  }
};

template <int PITCH>
struct Combine<PITCH, 0> {
  INLINE Combine(const CombineArguments&, int) {}
  INLINE void advance(const CombineArguments&, int) {}
  INLINE void finish(const CombineArguments&) {}
};
