// out[row] = left[row] x matrix[expert of row], for rows of DEPTH and matrices of DEPTH x WIDTH.
//
// A tile is up to 256 rows of one expert by 256 columns. `pipeline.cuh` has the warp roles and barriers.
// KIND is PLAIN (the left rows are in expert order), UP (gathered, then the activation) or BACK (gathered, then
// the activation's gradient). MATRIX_ACROSS says that the matrices' contiguous axis is WIDTH.
// With FLOAT8 an element of either operand is two 8-bit values, and CASTS has the epilogue emit 8 bits too.
// BIAS adds one to the sums. RANK adds a thin product, as more of the depth. The matrices' columns come in runs of
// RIGHT_WIDTH: one run, or the gates and then the ups.
#include "activation.cuh"
#include "bias.cuh"
#if FLOAT8
#include "scales.cuh"
#endif

enum { PLAIN, UP, BACK };
constexpr int GROUP = 8;

struct StoreRows : Store<WIDTH, false, false, (DEPTH > 8 * BOX ? 4 : DEPTH > 2 * BOX ? 2 : 1)> {
  INLINE void start(const Arguments&, Tile tile, int warp) {
    const auto part = Part<128>::of(tile, warp);
    corner = i64(part.first_row) * WIDTH + part.first_column;
    rows = part.rows;
    columns = WIDTH - part.first_column;
  }
};

template <int> struct EpilogueOf { using Type = StoreRows; };
template <> struct EpilogueOf<UP> { using Type = Activate; };
template <> struct EpilogueOf<BACK> { using Type = ActivateBackward; };

struct RaggedRows {
  using Epilogue = EpilogueOf<KIND>::Type;
  using SideJob = Combine<WIDTH, 0>;
  static constexpr bool GATHERS = KIND != PLAIN, LEFT_ACROSS = false, RIGHT_ACROSS = MATRIX_ACROSS;
  static constexpr int PRODUCER_REGISTERS = 40;
  static constexpr bool PAIRED = KIND == UP && GATED && !INTERLEAVED;  // right boxes are gate, up, gate, up
#if FLOAT8
  using Scales = Float8Scales<PAIRED, KIND != BACK>;
#else
  using Scales = Unscaled;
#endif
#if BIAS
  using Bias = ColumnBias<RIGHT_WIDTH, PAIRED, KIND == PLAIN>;
#else
  using Bias = NoBias;
#endif
  static constexpr int WHOLE_DEPTH = RANK ? THIN_FROM + RANK : DEPTH;
  static constexpr bool SHORT_TAIL = (WHOLE_DEPTH - 1) % BOX < 48 && !Scales::EACH_STAGE;
  static constexpr bool NEEDS_ROWS = true;
  static constexpr int COLUMNS = PAIRED ? TILE / 2 : TILE;
  static constexpr int ACROSS = ceil_div(RIGHT_WIDTH, COLUMNS);

  static INLINE int depth(Tile) { return WHOLE_DEPTH; }
  static INLINE bool has(Tile tile, int strip) { return strip * BOX < tile.rows; }
  static INLINE bool is_last_across(Tile tile) { return ACROSS == 1 || tile.place >= ACROSS - 1; }

  static INLINE int4 left_box(Tile tile, int strip, int done) {
    return ragged_box(done, tile.first_row + strip * BOX, min(tile.rows - strip * BOX, BOX));
  }

  static INLINE int4 right_box(Tile tile, int box, int done) {
    const int column = tile.place * COLUMNS + (PAIRED ? box / 2 : box) * BOX, half = PAIRED ? box % 2 : 0;
    return RIGHT_ACROSS ? int4{column, done, half, tile.expert} : int4{done, column, half, tile.expert};
  }

  // Each of the two warps fills one strip's boxes.
  struct Gather {
    static constexpr int TURNS = 1;
    LanePlace place;
    int second;
    u32 pieces[16];

    INLINE Gather(const Arguments& args, Tile tile, int second) : second(second) {
      UNROLL for (int half = 0; half < 2; ++half) {
        const int token = load_token(args.tokens + tile.first_row, tile.rows, strip_of(second) * BOX + 32 * half);
        UNROLL for (int i = 0; i < 8; ++i) pieces[8 * half + i] = in_round(piece_at<DEPTH>(token), i);
      }
    }

    INLINE void advance(const Arguments&, Tile, int) {}

    INLINE void fill(const Arguments& args, Tile tile, u32 boxes, int done, int) const {
      if (!has(tile, strip_of(second))) return;
      const uint4* from = element(args.gathered, done / 8 + place.piece);
      const bool inside = DEPTH % BOX == 0 || done + 8 * place.piece < DEPTH;
      UNROLL for (int i = 0; i < 16; ++i) place.copy(boxes + second * BOX_BYTES, i, element(from, pieces[i]), inside);
    }
  };

  // Tiles are numbered by expert. Within one, GROUP row tiles sweep the columns together, to share L2.
  // The warp looks at 32 experts at a time, and only ever moves on.
  struct Order {
    int total = 0, first_expert = -32, tiles_before = 0;
    int first_row, rows, tiles_so_far = 0;  // of the lane's expert

    static INLINE int rows_of(const Arguments& args, int expert) {
      return expert < EXPERTS ? __ldg(args.offsets + expert + 1) - __ldg(args.offsets + expert) : 0;
    }
    static INLINE int tiles_for(int rows) { return ceil_div(rows, TILE) * ACROSS; }

    INLINE Order(const Arguments& args) {
      for (int expert = lane_index(); expert < EXPERTS; expert += 32) total += tiles_for(rows_of(args, expert));
      total = __reduce_add_sync(~0u, total);
    }

    INLINE Tile find(const Arguments& args, int number) {
      while (number >= __shfl_sync(~0u, tiles_so_far, 31)) {
        tiles_before = __shfl_sync(~0u, tiles_so_far, 31);
        first_expert += 32;
        first_row = __ldg(args.offsets + min(first_expert + lane_index(), EXPERTS));
        rows = rows_of(args, first_expert + lane_index());
        tiles_so_far = tiles_for(rows);
        UNROLL for (int apart = 1; apart < 32; apart *= 2) {
          const int below = __shfl_up_sync(~0u, tiles_so_far, apart);
          if (lane_index() >= apart) tiles_so_far += below;
        }
        tiles_so_far += tiles_before;
      }
      const int owner = __popc(__ballot_sync(~0u, tiles_so_far <= number));
      const int its_rows = __shfl_sync(~0u, rows, owner);
      const int within = number - __shfl_sync(~0u, tiles_so_far, owner) + tiles_for(its_rows);
      const int group_start = within / (GROUP * ACROSS) * GROUP, in_group = within % (GROUP * ACROSS);
      const int group_size = min(GROUP, ceil_div(its_rows, TILE) - group_start);
      const int above = (group_start + in_group % group_size) * TILE;
      const int its_first_row = __shfl_sync(~0u, first_row, owner);
      return {first_expert + owner, its_first_row + above, min(its_rows - above, TILE), in_group / group_size};
    }
  };
};

KERNEL NAME(const __grid_constant__ Arguments args) { run_pipeline<RaggedRows>(args); }
