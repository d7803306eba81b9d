// The persistent kernel that both products share. A Product says what its tiles are and where their operands lie.
//
// Tile.  A cluster of two blocks computes 256 x 256, as four strips of 64 x 256, one for each consumer warpgroup.
//        Strips alternate between the blocks, so a tile of up to 128 lines takes half the time. The last tile
//        across multiplies only LAST_COLUMNS. A stage is 64 deep: a left box for each strip, and four right boxes
//        that the blocks share. With a RANK, the stages from THIN_FROM on hold a second, thin product, loaded by TMA.
// Warps. 0-7   two consumer warpgroups; each stores its last tile in small steps while it multiplies the next
//        8     (first block only) claims tiles from a global counter and sends them to both blocks
//        9     loads by TMA: half of the right boxes for both blocks, and the left boxes unless they are gathered
//        10-11 gather the left boxes (`gather.cuh`)
// Barriers. full[stage]: warp 9's bytes, and each gathering thread.  empty[stage]: both blocks' consumer warps.
//           posted[slot]: a tile has arrived.  taken[slot]: every warp of both blocks has read it.
#pragma once
#include "combine.cuh"
#include "gather.cuh"

constexpr int TILE = 256;
constexpr int STAGES = 4;
constexpr int SLOTS = 2;  // tiles that a cluster may claim ahead
constexpr int THREADS = 384;
constexpr int STAGE_BYTES = 6 * BOX_BYTES;
constexpr int STAGING_BYTES = 4096;  // for each consumer warp

struct Arguments {
  TensorMap left_map, right_map;
  u32* counter;  // zero before and after each launch
  const uint4* gathered;
  const int *offsets, *busiest, *tokens;
  const float* weights;
  void* out;
  uint4* activation;
  const uint4* h;
  float* dweight_parts;
  u32 num_rows;
  CombineArguments combine;
  const float *left_scales, *right_scales;  // of 8-bit operands
  uint2* cast;                              // an epilogue's 8-bit result
  float* cast_scales;
  const float* bias;  // in pairs of 16-bit elements
  TensorMap thin_left_map, thin_right_map;
};

struct Tile {
  int expert;  // negative when no work is left
  int first_row, rows;
  int place;  // the Product's own numbering of the tile within its expert
};

// Offsets in shared memory.
struct Shared {
  u32 base;
  INLINE u32 left(int stage, int warpgroup) const { return base + stage * STAGE_BYTES + warpgroup * BOX_BYTES; }
  INLINE u32 right(int stage) const { return left(stage, 2); }
  INLINE u32 staging(int warp) const { return base + STAGES * STAGE_BYTES + warp * STAGING_BYTES; }
  INLINE u32 tile(int slot) const { return staging(8) + 16 * slot; }
  INLINE u32 full(int stage) const { return tile(SLOTS) + 8 * stage; }
  INLINE u32 empty(int stage) const { return full(STAGES + stage); }
  INLINE u32 posted(int slot) const { return empty(STAGES + slot); }
  INLINE u32 taken(int slot) const { return posted(SLOTS + slot); }
};

// A position in a ring whose size is a power of two, and the parity of its barrier's phase.
template <int SIZE>
struct Ring {
  u32 turn = 0;
  INLINE int index() const { return turn % SIZE; }
  INLINE int previous() const { return (turn - 1) % SIZE; }
  INLINE int parity() const { return turn / SIZE & 1; }
};

INLINE int strip_of(int warpgroup) { return 2 * warpgroup + cluster_rank(); }

template <class Product>
INLINE bool is_full(Tile tile) { return LAST_COLUMNS == TILE || !Product::is_last_across(tile); }

// Coordinates in a map made by `maps.ragged_rows`: a box of `rows` rows, and zeros below them.
INLINE int4 ragged_box(int column, int first_row, int rows) {
  return {column, (1 << 30) - rows, first_row + rows, 1 << 30};
}

INLINE bool is_thin(int done) { return RANK > 0 && done >= THIN_FROM; }

INLINE void prefetch_weights(const Arguments& args, Tile tile) {
  if (8 * lane_index() < tile.rows) prefetch_line(args.weights + tile.first_row + 8 * lane_index());
}

INLINE bool next_tile(Shared shared, Ring<SLOTS>& slot, Tile& tile) {
  barrier_wait(shared.posted(slot.index()), slot.parity());
  const uint4 words = load_shared(shared.tile(slot.index()));
  tile = {uniform(words.x), uniform(words.y), uniform(words.z), uniform(words.w)};
  // An arrival in the cluster can overtake a load that is still queued, which would then read the slot's next tile.
  // So it depends on the words, of which no tile has all bits set.
  const bool loaded = (words.x & words.y & words.z & words.w) != ~0u;
  barrier_arrive_if(shared.taken(slot.index()), 0, loaded & lane_index() == 0);
  ++slot.turn;
  return tile.expert >= 0;
}

template <class Product>
INLINE void post_tiles(const Arguments& args, Shared shared) {
  typename Product::Order order(args);
  // Each cluster claims one number past the last tile. The final claim wraps the counter to zero.
  const u32 last_claim = order.total + gridDim.x / 2 - 1;
  for (Ring<SLOTS> slot;; ++slot.turn) {
    barrier_wait(shared.taken(slot.index()), slot.parity() ^ 1);
    const int number = uniform(lane_index() == 0 ? atomicInc(args.counter, last_claim) : 0);
    const Tile tile = number < order.total ? order.find(args, number) : Tile{-1};
    if (lane_index() < 2) {
      const int4 words = {tile.expert, tile.first_row, tile.rows, tile.place};
      send(shared.tile(slot.index()), words, shared.posted(slot.index()), lane_index());
    }
    if (tile.expert < 0) return;
  }
}

template <class Product>
INLINE void load_boxes(const Arguments& args, Shared shared) {
  Ring<SLOTS> slot;
  Ring<STAGES> stage;
  for (Tile tile; next_tile(shared, slot, tile);) {
    const int right_boxes = ceil_div(is_full<Product>(tile) ? TILE : LAST_COLUMNS, BOX);
    const int strips = Product::has(tile, strip_of(0)) + Product::has(tile, strip_of(1));
    NO_UNROLL for (int done = 0; done < Product::depth(tile); done += BOX, ++stage.turn) {
      const bool thin = is_thin(done);
      const int s = stage.index(), left_boxes = Product::GATHERS && !thin ? 0 : strips;
      const int deep = thin ? done - THIN_FROM : done;
      const TensorMap& left_map = thin ? args.thin_left_map : args.left_map;
      const TensorMap& right_map = thin ? args.thin_right_map : args.right_map;
      barrier_wait(shared.empty(s), stage.parity() ^ 1);
      if (elect_one()) {
        barrier_arrive_expecting(shared.full(s), (left_boxes + right_boxes) * BOX_BYTES);
        UNROLL for (int i = 0; i < 2; ++i) {
          if (const int box = 2 * i + cluster_rank(); box < right_boxes) {
            const int4 at = Product::right_box(tile, box, deep);
            load_box_for_both(shared.right(s) + box * BOX_BYTES, right_map, at, shared.full(s));
          }
          if constexpr (!Product::GATHERS || RANK > 0) {
            const int4 at = Product::left_box(tile, strip_of(i), deep);
            if (i < left_boxes) load_box(shared.left(s, i), left_map, at, shared.full(s));
          }
        }
      }
      Product::Scales::prefetch(args, tile, done / BOX);
    }
    Product::Epilogue::prefetch(args, tile);
    Product::Bias::prefetch(args, tile);
  }
}

// A Gather fills TURNS stages, which are unrolled, between two calls of `advance`.
template <class Product>
INLINE void gather_boxes(const Arguments& args, Shared shared, int second) {
  Ring<SLOTS> slot;
  Ring<STAGES> stage;
  for (Tile tile; next_tile(shared, slot, tile);) {
    typename Product::Gather gather(args, tile, second);
    NO_UNROLL for (int done = 0; done < Product::depth(tile);) {
      UNROLL for (int turn = 0; turn < Product::Gather::TURNS; ++turn) {
        if (done >= Product::depth(tile)) break;
        barrier_wait(shared.empty(stage.index()), stage.parity() ^ 1);
        if (!is_thin(done)) gather.fill(args, tile, shared.left(stage.index(), 0), done, turn);
        barrier_arrive_after_copies(shared.full(stage.index()));
        done += BOX;
        ++stage.turn;
      }
      if (done < Product::depth(tile)) gather.advance(args, tile, done);
    }
  }
}

// The Scales of 16-bit operands. `scales.cuh` has the other kind.
struct Unscaled {
  static constexpr bool EACH_STAGE = false;
  INLINE Unscaled(const Arguments&, Tile, int) {}
  static INLINE void prefetch(const Arguments&, Tile, int) {}
  INLINE int fetch(int) const { return 0; }
  INLINE int fetch_for_tile() const { return 0; }
  template <bool WIDE>
  INLINE void after_tile(float (&)[128], int) const {}
};

// `bias.cuh` has the other kind.
struct NoBias {
  INLINE NoBias(const Arguments&, Tile, int) {}
  static INLINE void prefetch(const Arguments&, Tile) {}
  template <bool WIDE>
  INLINE void add(float (&)[128]) const {}
};

// Which of a lane's 64 pairs of sums the Epilogue gets as the i-th: the first 32 are its first half.
template <class Epilogue>
INLINE constexpr int pair_for(int i) { return i; }

// Rounds a finished strip to 16 bits, so that its sums are free for the next tile, and hands it to the Epilogue in
// two halves of 128 columns: one waits in registers while the other is in shared memory.
template <class Epilogue>
struct Drain {
  Epilogue epilogue;
  typename Epilogue::Fetched inputs;
  u32 waiting[32];
  int step = 0, steps = 0;

  // Before the strip's sums are complete: finishes the last strip, and asks for the first step's global inputs.
  INLINE void prepare(const Arguments& args, Shared shared, int warp, Tile tile) {
    finish(args, shared, warp);
    epilogue.start(args, tile, warp);
    inputs = epilogue.fetch(args, 0, true);
  }

  INLINE void start(Shared shared, int warp, bool wide, float (&sums)[128]) {
    const auto pair = [&](int i) { return pack(sums[2 * pair_for<Epilogue>(i)], sums[2 * pair_for<Epilogue>(i) + 1]); };
    stage(shared, warp, pair);
    UNROLL for (int i = 0; i < 32; ++i) waiting[i] = pair(32 + i);
    step = 0;
    steps = (1 + wide) * Epilogue::STEPS;
  }

  INLINE bool busy() const { return step != steps; }

  // One step, which calls `multiply` with 0 to 3 as it goes. A warp may have to wait until the tensor cores take its
  // wgmma, so its other work is spread between them.
  template <class Multiply>
  INLINE void advance(const Arguments& args, Shared shared, int warp, Multiply multiply) {
    if (step == Epilogue::STEPS) stage(shared, warp, [&](int i) { return waiting[i]; });
    const auto next = epilogue.fetch(args, step + 1, step + 1 < steps);
    epilogue.run(args, shared.staging(warp), step++, inputs, multiply);
    inputs = next;
  }

  INLINE void finish(const Arguments& args, Shared shared, int warp) {
    NO_UNROLL while (busy()) advance(args, shared, warp, [](int) {});
  }

  // A warp's staging area holds 16 lines of 128 columns. TRANSPOSED, it holds 32 columns of the warpgroup's 64
  // lines. Pieces of 16 bytes are swizzled by the staged row.
  template <class Pairs>
  INLINE void stage(Shared shared, int warp, Pairs pair) {
    constexpr bool TRANSPOSED = Epilogue::TRANSPOSED;
    const int lane = lane_index();
    const u32 area = shared.staging(TRANSPOSED ? warp & 4 : warp);
    const u32 first = TRANSPOSED ? (lane / 16 * 8 + lane % 8) * 128 + ((warp % 4 * 2 + lane / 8 % 2) ^ lane % 8) * 16
                                 : lane % 16 * 256 + (lane / 16 ^ lane % 8) * 16;
    TRANSPOSED ? warpgroup_sync(warp / 4) : __syncwarp();
    UNROLL for (int i = 0; i < 8; ++i) {
      const u32 at = TRANSPOSED ? first + i * 16 * 128 : (first ^ i % 4 * 32) + i / 4 * 128;
      store_matrices<TRANSPOSED>(area + at, pair(4 * i), pair(4 * i + 1), pair(4 * i + 2), pair(4 * i + 3));
    }
    TRANSPOSED ? warpgroup_sync(warp / 4) : __syncwarp();
  }
};

template <class Product>
struct Consumer {
  const Arguments& args;
  const Shared shared;
  const int warp;
  Ring<STAGES> stage;
  Drain<typename Product::Epilogue> drain;
  typename Product::SideJob side_job{args.combine, warp};

  INLINE void release(int index, bool wanted = true) {
    barrier_arrive_if(shared.empty(index), lane_index() % 2, wanted & lane_index() < 2);
  }

  template <bool FULL>
  INLINE void multiply(Tile tile, float (&sums)[128]) {
    constexpr bool WIDE = FULL || LAST_COLUMNS > TILE / 2;  // has a second half
    const int depth = Product::depth(tile);
    typename Product::Scales scales(args, tile, warp);
    constexpr bool RESCALES = Product::Scales::EACH_STAGE;
    const auto multiply_slice = [&](int done, int slice) {
      const u32 left = shared.left(stage.index(), warp / 4), right = shared.right(stage.index());
      wgmma<FULL, Product::LEFT_ACROSS, Product::RIGHT_ACROSS>(sums, left, right, slice, done + slice);
    };
    int done = 0;
    const auto turn = [&](auto work) {
      barrier_wait(shared.full(stage.index()), stage.parity());
      side_job.advance(args.combine, args.combine.period);  // after the wait, whose loop would stall on its loads
      const auto for_scales = scales.fetch(done / BOX);
      work([&](int slice) {
        if (slice == 0 || (slice == 1 && !RESCALES)) wgmma_fence();
        multiply_slice(done, slice);
        if (slice == 3) wgmma_commit();
        if (slice == 0 && !RESCALES) {  // a group of its own, so that the last stage is freed early
          wgmma_commit();
          wgmma_wait<1>();
          release(stage.previous(), done);
        }
      });
      if constexpr (RESCALES) {
        const auto factors = scales.after_stage(for_scales, done / BOX);
        wgmma_wait<0>();
        pin(sums);
        release(stage.index());
        scales.template scale<WIDE>(sums, factors);
        pin(sums);
      }
      done += BOX;
      ++stage.turn;
    };
    const auto only_multiply = [](auto multiply) { UNROLL for (int slice = 0; slice < 4; ++slice) multiply(slice); };
    const int whole_stages_end = depth - (Product::SHORT_TAIL ? 48 : 0);
    NO_UNROLL while (done < whole_stages_end && drain.busy()) {
      turn([&](auto multiply) { drain.advance(args, shared, warp, multiply); });
      // Where stages are to spare, the stores are spread over more of them.
      const int steps = 2 * Product::Epilogue::STEPS, spare = whole_stages_end / BOX - steps;
      if (done < whole_stages_end && spare > 0 && u32(drain.step * spare) % steps < spare) turn(only_multiply);
    }
    NO_UNROLL while (done < whole_stages_end) turn(only_multiply);
    if (Product::SHORT_TAIL && done < depth) {
      barrier_wait(shared.full(stage.index()), stage.parity());
      NO_UNROLL for (int slice = 0; done + 16 * slice < depth; ++slice) {
        wgmma_fence();
        multiply_slice(done, slice);
        wgmma_commit();
      }
      wgmma_wait<0>();
      release(stage.previous(), done);
      ++stage.turn;
    }
    drain.prepare(args, shared, warp, tile);
    const auto for_tile = scales.fetch_for_tile();
    const typename Product::Bias bias(args, tile, warp);
    wgmma_wait<0>();
    pin(sums);
    if (!RESCALES) release(stage.previous());
    scales.template after_tile<WIDE>(sums, for_tile);
    bias.template add<WIDE>(sums);
    drain.start(shared, warp, WIDE, sums);
  }

  INLINE void stand_by(Tile tile) {
    NO_UNROLL for (int done = 0; done < Product::depth(tile); done += BOX, ++stage.turn) {
      barrier_wait(shared.full(stage.index()), stage.parity());
      release(stage.index());
      if (drain.busy()) drain.advance(args, shared, warp, [](int) {});
    }
  }

  INLINE void run() {
    Ring<SLOTS> slot;
    float sums[128];
    for (Tile tile; next_tile(shared, slot, tile);) {
      if (!Product::has(tile, strip_of(warp / 4))) {
        stand_by(tile);
      } else if (is_full<Product>(tile)) {
        multiply<true>(tile, sums);
      } else {
        multiply<false>(tile, sums);
      }
    }
    drain.finish(args, shared, warp);
    side_job.finish(args.combine);
  }
};

template <class Product>
INLINE void run_pipeline(const Arguments& args) {
  extern __shared__ __align__(1024) unsigned char memory[];
  const Shared shared = {u32(__cvta_generic_to_shared(memory))};
  const int warp = uniform(threadIdx.x / 32);
  constexpr int GATHER_WARPS = Product::GATHERS ? 2 : 0;
  const bool idle = Product::NEEDS_ROWS && __ldg(args.offsets + EXPERTS) == 0;  // as most rounds of a dispatch are
  if (threadIdx.x == 0) {
    UNROLL for (int stage = 0; stage < STAGES; ++stage) {
      barrier_init(shared.full(stage), 1 + 32 * GATHER_WARPS);
      barrier_init(shared.empty(stage), 2 * 8);
    }
    UNROLL for (int slot = 0; slot < SLOTS; ++slot) {
      barrier_init(shared.posted(slot), 1);
      barrier_init(shared.taken(slot), 2 * (9 + GATHER_WARPS));
    }
    barrier_init_fence();
  }
  if (idle) return;
  cluster_sync();

  // A block must outlive the other's arrivals at its barriers, hence the last synchronisation.
  if (warp < 8) {
    take_registers<(504 - Product::PRODUCER_REGISTERS) / 2>();
    Consumer<Product>{args, shared, warp}.run();
    cluster_sync();
  } else {
    yield_registers<Product::PRODUCER_REGISTERS>();
    if (warp == 8) {
      if (cluster_rank() == 0) post_tiles<Product>(args, shared);
    } else if (warp == 9) {
      load_boxes<Product>(args, shared);
    } else if constexpr (Product::GATHERS) {
      gather_boxes<Product>(args, shared, warp - 10);
      asm volatile("cp.async.wait_all;" ::: "memory");
    }
    __syncwarp();
    cluster_sync();
  }
}

#define KERNEL extern "C" __global__ void __cluster_dims__(2, 1, 1) __launch_bounds__(THREADS, 1)
