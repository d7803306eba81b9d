// out[expert] = sum over the expert's rows of gathered[token of row] (HEIGHT) outer right[row] (WIDTH).
//
// A tile is 256 x 256 of one expert's result, and as deep as the expert has rows. `pipeline.cuh` has the warp roles
// and barriers. OUT_TRANSPOSED says that the result's contiguous axis is HEIGHT; with ADD it is an fp32 sum to add to.
#include "store.cuh"

constexpr int TALL = ceil_div(HEIGHT, TILE), ACROSS = ceil_div(WIDTH, TILE);

// The smaller operand is swept first, so that it stays in L2.
INLINE int first_line(Tile tile, int strip) {
  return (TALL <= ACROSS ? u32(tile.place) % TALL : u32(tile.place) / ACROSS) * TILE + strip * BOX;
}
INLINE int first_column(Tile tile) { return (TALL <= ACROSS ? u32(tile.place) / TALL : u32(tile.place) % ACROSS) * TILE; }

struct StoreMatrix : Store<OUT_TRANSPOSED ? HEIGHT : WIDTH, OUT_TRANSPOSED, ADD_TO_OUT, 4> {
  INLINE void start(const Arguments&, Tile tile, int warp) {
    const int line = first_line(tile, strip_of(warp / 4)) + (TRANSPOSED ? 0 : warp % 4 * 16);
    const int column = first_column(tile) + (TRANSPOSED ? warp % 4 * 32 : 0);
    corner = i64(tile.expert) * HEIGHT * WIDTH + (TRANSPOSED ? i64(column) * HEIGHT + line : i64(line) * WIDTH + column);
    rows = TRANSPOSED ? WIDTH - column : HEIGHT - line;
    columns = TRANSPOSED ? HEIGHT - line : WIDTH - column;
  }
};

struct RaggedDepth {
  using Epilogue = StoreMatrix;
  using Scales = Unscaled;
  using SideJob = Combine<HEIGHT, COMBINE_CHOICES>;
  static constexpr bool GATHERS = true, LEFT_ACROSS = true, RIGHT_ACROSS = true, SHORT_TAIL = true;
  static constexpr int PRODUCER_REGISTERS = 56;

  // An expert with no rows multiplies one slice of zeros, and so writes zeros.
  static INLINE int depth(Tile tile) { return max(tile.rows, 1); }
  static INLINE bool has(Tile tile, int strip) { return HEIGHT % TILE == 0 || first_line(tile, strip) < HEIGHT; }
  static INLINE bool is_last_across(Tile tile) { return ACROSS == 1 || first_column(tile) + TILE >= WIDTH; }

  static INLINE int4 right_box(Tile tile, int box, int done) {
    return ragged_box(first_column(tile) + box * BOX, tile.first_row + done, min(tile.rows - done, BOX));
  }

  // Asks for tokens four stages at a time, four stages early.
  struct Gather {
    int2 tokens[4], later[4];
    int line;
    INLINE Gather(const Arguments& args, Tile tile, int strip) : line(first_line(tile, strip)) {
      UNROLL for (int i = 0; i < 4; ++i) later[i] = load_tokens(args, tile, i * BOX);
    }
    INLINE void fill(const Arguments& args, Tile tile, u32 box, int done) {
      const int turn = done / BOX % 4;
      if (turn == 0) {
        UNROLL for (int i = 0; i < 4; ++i) tokens[i] = later[i];
      }
      gather_box<HEIGHT>(box, args.gathered, line, tile.rows > 0, [&](int i) { return token_in_round(tokens[0], i); });
      UNROLL for (int i = 0; i < 3; ++i) tokens[i] = tokens[i + 1];
      if (turn == 0) {
        UNROLL for (int i = 0; i < 4; ++i) later[i] = load_tokens(args, tile, done + (4 + i) * BOX);
      }
    }
  };

  // The busiest experts come first, so that the last tiles are the shortest.
  struct Order {
    static constexpr int total = EXPERTS * TALL * ACROSS;
    INLINE Order(const Arguments&) {}
    INLINE Tile find(const Arguments& args, int number) {
      const int expert = __ldg(args.busiest + number / (TALL * ACROSS)), first_row = __ldg(args.offsets + expert);
      return {expert, first_row, __ldg(args.offsets + expert + 1) - first_row, number % (TALL * ACROSS)};
    }
  };
};

KERNEL NAME(const __grid_constant__ Arguments args) { run_pipeline<RaggedDepth>(args); }
