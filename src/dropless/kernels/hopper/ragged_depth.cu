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

struct StoreMatrix : Store<OUT_TRANSPOSED ? HEIGHT : WIDTH, OUT_TRANSPOSED, ADD_TO_OUT, DRAIN_STEPS> {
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
  using SideJob = Combine<HEIGHT, COMBINE_CHOICES>;
  static constexpr bool GATHERS = true, LEFT_ACROSS = true, RIGHT_ACROSS = true, SHORT_TAIL = SKIP_TAIL;
  static constexpr int PRODUCER_REGISTERS = 40;

  // An expert with no rows multiplies one slice of zeros, and so writes zeros.
  static INLINE int depth(Tile tile) { return max(tile.rows, 1); }
  static INLINE bool has(Tile tile, int strip) { return HEIGHT % TILE == 0 || first_line(tile, strip) < HEIGHT; }
  static INLINE bool is_wide(Tile tile) {
    return WIDTH - (ACROSS - 1) * TILE > TILE / 2 || (ACROSS > 1 && first_column(tile) + TILE / 2 < WIDTH);
  }

  static INLINE int4 right_box(Tile tile, int box, int done) {
    return ragged_box(first_column(tile) + box * BOX, tile.first_row + done, min(tile.rows - done, BOX));
  }

  // Asks for each stage's tokens during the stage before.
  struct Gather {
    int2 tokens;
    int line;
    INLINE Gather(const Arguments& args, Tile tile, int strip)
        : tokens(load_tokens(args, tile, 0)), line(first_line(tile, strip)) {}
    INLINE void fill(const Arguments& args, Tile tile, u32 box, int done) {
      const int2 now = tokens;
      tokens = load_tokens(args, tile, done + BOX);
      gather_box<HEIGHT>(box, args.gathered, line, tile.rows > 0, [&](int i) { return token_in_round(now, i); });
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
