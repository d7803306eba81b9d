// The epilogues that apply the activation and its gradient. A lane works on eight neighbouring columns of one row.
#pragma once
#include "cast.cuh"
#include "store.cuh"

enum { SILU, GELU, GELU_TANH, RELU };
constexpr int H_WIDTH = GATED ? 2 * WIDTH : WIDTH;

INLINE float reciprocal(float x) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

INLINE float sigmoid(float x) { return reciprocal(1 + __expf(-x)); }

// The activation and its slope.
INLINE float2 activate(float x) {
  if constexpr (ACTIVATION == RELU) {
    return x <= 0 ? float2{0, 0} : float2{x, 1};
  } else if constexpr (ACTIVATION == GELU) {
    // Abramowitz and Stegun 26.2.17: the normal tail to 1e-7, in fewer registers than erff takes.
    const float density = 0.39894228f * __expf(-0.5f * x * x), t = reciprocal(1 + 0.2316419f * fabsf(x));
    const float series = t * (0.31938153f + t * (-0.35656378f + t * (1.7814779f + t * (-1.821256f + t * 1.3302744f))));
    const float below = x < 0 ? density * series : 1 - density * series;
    return {x * below, below + x * density};
  } else if constexpr (ACTIVATION == GELU_TANH) {
    const float open = sigmoid(x * (1.59576912f + 0.07135482f * x * x)), value = x * open;
    return {value, open + value * (1 - open) * (1.59576912f + 0.21406445f * x * x)};
  } else {
    const float open = sigmoid(x), value = x * open;
    return {value, open + value * (1 - open)};
  }
}

// The part of a tile that one warp holds, and a lane's place in it at each step.
template <int HALF_COLUMNS>
struct Part {
  static constexpr int LANES_PER_ROW = HALF_COLUMNS / 8;
  static constexpr int STEPS = LANES_PER_ROW / 2;
  int first_row, rows, first_column;

  static INLINE Part of(Tile tile, int warp) {
    const int above = strip_of(warp / 4) * BOX + warp % 4 * 16;
    return {tile.first_row + above, tile.rows - above, tile.place * 2 * HALF_COLUMNS};
  }
  static INLINE int line(u32 step) { return step % STEPS * (16 / STEPS) + lane_index() / LANES_PER_ROW; }
  static INLINE int byte() { return lane_index() % LANES_PER_ROW * 16; }
  INLINE u32 row(u32 step) const { return first_row + line(step); }
  INLINE u32 column(u32 step) const { return first_column + step / STEPS * HALF_COLUMNS + byte() / 2; }
  INLINE bool inside(u32 step) const {
    return line(step) < rows & (WIDTH % (2 * HALF_COLUMNS) == 0 | column(step) < WIDTH);
  }
};

template <int PITCH, class Place>
INLINE u32 piece_in(Place part, u32 step) { return piece_at<PITCH>(part.row(step), part.column(step)); }

INLINE void prefetch_weights(const Arguments& args, Tile tile) {
  if (8 * lane_index() < tile.rows) prefetch_line(args.weights + tile.first_row + 8 * lane_index());
}

// A cast needs a row's 128 columns in one step. So a half is eight rows: their gates, and below those their ups.
struct WholeRows : Part<128> {
  static constexpr int STEPS = 4;
  static INLINE WholeRows of(Tile tile, int warp) {
    const auto part = Part<64>::of(tile, warp);
    return {{part.first_row, part.rows, part.first_column}};
  }
  static INLINE int line(u32 step) { return 2 * (step % STEPS) + lane_index() / 16; }
  INLINE u32 row(u32 step) const { return first_row + 2 * step + lane_index() / 16; }
  INLINE u32 column(u32) const { return first_column + byte() / 2; }
  INLINE bool inside(u32 step) const { return int(2 * step + lane_index() / 16) < rows; }
};

// Writes H and A. With a gate, a staged half is 64 gate columns and then the same 64 of up, unless A is cast.
struct Activate {
#if CASTS
  using Place = WholeRows;
#else
  using Place = Part<GATED ? 64 : 128>;
#endif
  static constexpr bool TRANSPOSED = false;
  static constexpr int STEPS = Place::STEPS;
  Place part;

  using Fetched = float;  // the row's router weight

  static INLINE void prefetch(const Arguments& args, Tile tile) { prefetch_weights(args, tile); }

  INLINE void start(const Arguments&, Tile tile, int warp) { part = Place::of(tile, warp); }

  INLINE Fetched fetch(const Arguments& args, u32 step, bool wanted) const {
    return load_if(element(args.weights, part.row(step)), wanted & part.inside(step));
  }

  template <class Multiply>
  INLINE void run(const Arguments& args, u32 staging, u32 step, float weight, Multiply multiply) {
    multiply(0);
    const u32 at = staged<256>(staging, Place::line(step), Place::byte());
    uint4 gates = load_shared(at), ups = GATED ? load_shared(at + (CASTS ? 8 * 256 : 128)) : uint4{}, results;
    const float before = WEIGHT_BEFORE ? weight : 1, after = WEIGHT_BEFORE && !GATED ? 1 : weight;
    UNROLL for (int i = 0; i < 4; ++i) {
      if (i % 2 == 0) multiply(1 + i / 2);
      const float2 gate = unpack(word(gates, i)), up = GATED ? unpack(word(ups, i)) : float2{1, 1};
      word(results, i) = pack(activate(gate.x * before).x * up.x * after, activate(gate.y * before).x * up.y * after);
    }
    multiply(3);
    const bool inside = part.inside(step);
    uint4* h = element((uint4*)args.out, piece_in<H_WIDTH>(part, step));
    store_global_if(h, gates, inside);
    if (GATED) store_global_if(h + WIDTH / 8, ups, inside);
    if constexpr (CASTS) {
      const float magnitude = largest_in_blocks(results, results).x;
      store_cast(args, piece_in<WIDTH>(part, step), results, magnitude, inside);
    } else {
      store_global_if(element(args.activation, piece_in<WIDTH>(part, step)), results, inside);
    }
  }
};

// Pair 2 j + r is row r of a lane's two, in the j-th eight columns. Odd pairs are staged on the lower eight lines.
template <>
INLINE constexpr int pair_for<Activate>(int i) {
  const int half = i / 32, eight = i % 32 / 2, is_up = i % 2;
  return CASTS ? 2 * (eight / 8 * 16 + is_up * 8 + eight % 8) + half : i;
}

// The staged strip is the gradient of the unweighted A. Writes the gradient of H, A again, and for each 128
// columns a part of the router weight's gradient.
struct ActivateBackward {
  using Place = Part<128>;
  static constexpr bool TRANSPOSED = false;
  static constexpr int STEPS = Place::STEPS;
  Place part;

  struct Fetched {
    uint4 gates, ups;
    float weight;
  };

  static INLINE void prefetch(const Arguments& args, Tile tile) { prefetch_weights(args, tile); }

  INLINE void start(const Arguments&, Tile tile, int warp) { part = Place::of(tile, warp); }

  // Also brings the next step's H into L2. Were it asked for a whole tile early, most would be gone before its use.
  INLINE Fetched fetch(const Arguments& args, u32 step, bool wanted) const {
    Fetched fetched = {};
    wanted &= part.inside(step);
    const uint4* h = element(args.h, piece_in<H_WIDTH>(part, step));
    load_once_if(fetched.gates, h, wanted);
    if (GATED) load_once_if(fetched.ups, h + WIDTH / 8, wanted);
    fetched.weight = load_if(element(args.weights, part.row(step)), wanted);
    const u32 next = piece_in<H_WIDTH>(part, step + 1) + (GATED ? lane_index() % 2 * (WIDTH / 8) : 0);
    prefetch_line_if(element(args.h, next), wanted & step + 1 < 2 * STEPS & part.inside(step + 1));
    return fetched;
  }

  // One element: returns (dgate, dup, a), and adds to the router weight's gradient.
  static INLINE float3 differentiate(float da, float gate, float up, float weight, float& dweight) {
    const float2 f = activate(WEIGHT_BEFORE ? gate * weight : gate);
    const float factor = WEIGHT_BEFORE && !GATED ? 1 : up * weight;
    const float dgate = da * factor * f.y, dup = da * f.x;
    dweight += WEIGHT_BEFORE ? dgate * gate + (GATED ? dup * up : 0) : dup * up;
    return {WEIGHT_BEFORE ? dgate * weight : dgate, dup * weight, f.x * factor};
  }

  template <class Multiply>
  INLINE void run(const Arguments& args, u32 staging, u32 step, Fetched& fetched, Multiply multiply) {
    uint4 das = load_shared(staged<256>(staging, Place::line(step), Place::byte())), dgates, dups, results;
    float dweight = 0;
    UNROLL for (int i = 0; i < 4; ++i) {
      if (i < 3) multiply(i);
      const float2 da = unpack(word(das, i)), gate = unpack(word(fetched.gates, i));
      const float2 up = GATED ? unpack(word(fetched.ups, i)) : float2{1, 1};
      const float3 low = differentiate(da.x, gate.x, up.x, fetched.weight, dweight);
      const float3 high = differentiate(da.y, gate.y, up.y, fetched.weight, dweight);
      word(dgates, i) = pack(low.x, high.x);
      word(dups, i) = pack(low.y, high.y);
      word(results, i) = pack(low.z, high.z);
    }
    multiply(3);
    const bool inside = part.inside(step);
    if (!inside) dweight = 0;
    UNROLL for (int apart = 8; apart; apart /= 2) dweight += __shfl_xor_sync(~0u, dweight, apart);
    const u32 piece = piece_in<H_WIDTH>(part, step);
    uint4* dh = element((uint4*)args.out, piece);
    store_global_if(dh, dgates, inside);
    if (GATED) store_global_if(dh + WIDTH / 8, dups, inside);
    store_global_if(element(args.activation, piece_in<WIDTH>(part, step)), results, inside);
    if constexpr (CASTS) {
      const float2 magnitudes = largest_in_blocks(dgates, dups);
      store_cast(args, piece, dgates, magnitudes.x, inside);
      store_cast(args, piece + WIDTH / 8, dups, magnitudes.y, inside);
    }
    const u32 at = (part.first_column / 128u + step / STEPS) * args.num_rows + part.row(step);
    store_global_if(element(args.dweight_parts, at), dweight, inside && Place::byte() == 0);
  }
};
