// out[expert] = sum over the expert's rows of gathered[token of row] (HEIGHT) outer right[row] (WIDTH).
//
// A tile is 256 x 256 of one expert's result, and as deep as the expert has rows. `pipeline.cuh` has the warp roles
// and barriers. OUT_TRANSPOSED says that the result's contiguous axis is HEIGHT; with ADD_TO_OUT it is a sum to add to.
// An OPTIONAL result is left as it was if there are no rows at all.
// With SUMS_ROWS, the strip after HEIGHT's last, which would stand idle, gathers ones, and so sums the right rows.
#include "store.cuh"

constexpr int TALL = ceil_div(HEIGHT, TILE), ACROSS = ceil_div(WIDTH, TILE);
constexpr int ONES_LINE = ceil_div(HEIGHT, BOX) * BOX, ONES_BOX = ONES_LINE % TILE / (2 * BOX);
static_assert(!SUMS_ROWS || ONES_LINE % TILE);

// The smaller operand is swept first, so that it stays in L2.
INLINE int first_line(Tile tile, int strip) {
  return (TALL <= ACROSS ? u32(tile.place) % TALL : u32(tile.place) / ACROSS) * TILE + strip * BOX;
}
INLINE int first_column(Tile tile) {
  return (TALL <= ACROSS ? u32(tile.place) / TALL : u32(tile.place) % ACROSS) * TILE;
}

struct StoreMatrix : Store<OUT_TRANSPOSED ? HEIGHT : WIDTH, OUT_TRANSPOSED, ADD_TO_OUT, 4, FP32_OUT> {
  INLINE void start(const Arguments&, Tile tile, int warp) {
    const int line = first_line(tile, strip_of(warp / 4)) + (TRANSPOSED ? 0 : warp % 4 * 16);
    const int column = first_column(tile) + (TRANSPOSED ? warp % 4 * 32 : 0);
    const i64 within = TRANSPOSED ? i64(column) * HEIGHT + line : i64(line) * WIDTH + column;
    corner = i64(tile.expert) * HEIGHT * WIDTH + within;
    rows = TRANSPOSED ? WIDTH - column : HEIGHT - line;
    columns = TRANSPOSED ? HEIGHT - line : WIDTH - column;
  }
};

// A piece for each lane: copies of one piece to many places would take turns.
struct alignas(128) Ones {
  u32 words[32 * 4];
  constexpr Ones() : words{} {
    for (u32& word : words) word = FLOAT16 ? 0x3c003c00 : 0x3f803f80;
  }
};
__device__ const Ones ones;

// In the place of a bias, writes the first line of that strip: the bias's gradient.
struct RowSums {
  const Arguments& args;
  const Tile tile;
  const int warp;
  static INLINE void prefetch(const Arguments&, Tile) {}
  INLINE RowSums(const Arguments& args, Tile tile, int warp) : args(args), tile(tile), warp(warp) {}

  template <bool WIDE>
  INLINE void add(float (&sums)[128]) const {
    if (warp % 4 || first_line(tile, strip_of(warp / 4)) != ONES_LINE) return;
    const int first = first_column(tile) + 2 * lane_index(), columns = lane_index() < 4 ? WIDTH - first : 0;
    float* pairs = element((float*)args.activation, u32(tile.expert * WIDTH + first) / 2);
    UNROLL for (int i = 0; i < (WIDE ? 128 : 64); i += 4) {
      store_global_if(pairs + i, __uint_as_float(pack(sums[i], sums[i + 1])), 2 * i < columns);
    }
  }
};

struct RaggedDepth {
  using Epilogue = StoreMatrix;
  using Scales = Unscaled;
#if SUMS_ROWS
  using Bias = RowSums;
#else
  using Bias = NoBias;
#endif
  using SideJob = Combine<HEIGHT, COMBINE_CHOICES>;
  static constexpr bool GATHERS = true, LEFT_ACROSS = true, RIGHT_ACROSS = true, SHORT_TAIL = true;
  static constexpr bool NEEDS_ROWS = (ADD_TO_OUT || OPTIONAL) && COMBINE_CHOICES == 0;
  static constexpr int PRODUCER_REGISTERS = 56;

  // An expert with no rows multiplies one slice of zeros, and so writes zeros.
  static INLINE int depth(Tile tile) { return max(tile.rows, 1); }
  static INLINE bool has(Tile tile, int strip) {
    return HEIGHT % TILE == 0 || first_line(tile, strip) < HEIGHT + SUMS_ROWS * BOX;
  }
  static INLINE bool is_last_across(Tile tile) { return ACROSS == 1 || first_column(tile) + TILE >= WIDTH; }

  static INLINE int4 right_box(Tile tile, int box, int done) {
    return ragged_box(first_column(tile) + box * BOX, tile.first_row + done, min(tile.rows - done, BOX));
  }

  // Both strips take the same tokens, so each of the two warps fills 32 lines of both boxes. It asks for the tokens of
  // TURNS stages at a time, as many stages early.
  struct Gather {
    static constexpr int TURNS = 4;
    LanePlace place;
    int skip;
    u32 pieces[TURNS], later_tokens[TURNS];
    const uint4* columns;
    bool inside[2];

    INLINE Gather(const Arguments& args, Tile tile, int second) : skip(32 * second) {
      ask(args, tile, 0);
      columns = args.gathered + first_line(tile, strip_of(0)) / 8 + place.piece;
      UNROLL for (int box = 0; box < 2; ++box) {
        const int line = first_line(tile, strip_of(box)) + 8 * place.piece;
        inside[box] = tile.rows > 0 && (HEIGHT % TILE == 0 || line < HEIGHT);
      }
      advance(args, tile, 0);
    }

    INLINE void ask(const Arguments& args, Tile tile, int done) {
      UNROLL for (int i = 0; i < TURNS; ++i) {
        later_tokens[i] = load_token(args.tokens + tile.first_row, tile.rows, done + i * BOX + skip);
      }
    }

    INLINE void advance(const Arguments& args, Tile tile, int done) {
      UNROLL for (int i = 0; i < TURNS; ++i) pieces[i] = piece_at<HEIGHT>(later_tokens[i]);
      ask(args, tile, done + TURNS * BOX);
    }

    INLINE void fill(const Arguments&, Tile tile, u32 boxes, int, int turn) const {
      UNROLL for (int i = 0; i < 8; ++i) {
        const uint4* row = element(columns, in_round(pieces[turn], i));
        UNROLL for (int box = 0; box < 2; ++box) {  // a block's strips are two apart
          const bool of_ones = SUMS_ROWS && box == ONES_BOX && first_line(tile, strip_of(box)) == ONES_LINE;
          const uint4* from = of_ones ? (const uint4*)ones.words + lane_index() : row + box * 2 * BOX / 8;
          place.copy(boxes + box * BOX_BYTES + skip * 128, i, from, inside[box] || of_ones);
        }
      }
    }
  };

  // The busiest experts come first, so that the last tiles are the shortest. But adding a tile of fewer than
  // LIGHT_ROWS to a sum takes longer than multiplying it, so such tiles alternate with the longest, and
  // experts after the last that has rows are left out, unless their zero row sums must be written.
  struct Order {
    static constexpr int LIGHT_ROWS = FP32_OUT ? 512 : 256;
    int total = EXPERTS * TALL * ACROSS, pairs = 0;

    INLINE Order(const Arguments& args) {
      if (!ADD_TO_OUT) return;
      int used = 0, heavy = 0;
      for (int i = lane_index(); i < EXPERTS; i += 32) {
        const int expert = __ldg(args.busiest + i);
        const int rows = __ldg(args.offsets + expert + 1) - __ldg(args.offsets + expert);
        if (rows > 0 || SUMS_ROWS) used = i + 1;
        heavy += rows >= LIGHT_ROWS;
      }
      used = __reduce_max_sync(~0u, used);
      heavy = __reduce_add_sync(~0u, heavy);
      total = used * TALL * ACROSS;
      pairs = min(heavy, used - heavy) * TALL * ACROSS;
    }

    INLINE Tile find(const Arguments& args, int number) {
      if (ADD_TO_OUT) number = number >= 2 * pairs ? number - pairs : number % 2 ? total - 1 - number / 2 : number / 2;
      const int expert = __ldg(args.busiest + number / (TALL * ACROSS)), first_row = __ldg(args.offsets + expert);
      return {expert, first_row, __ldg(args.offsets + expert + 1) - first_row, number % (TALL * ACROSS)};
    }
  };
};

KERNEL NAME(const __grid_constant__ Arguments args) { run_pipeline<RaggedDepth>(args); }
