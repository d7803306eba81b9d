"""Write tokens into other ranks' memory, and their experts' results back. `parallel/dispatch/peer.py` has the protocol.

W ranks have T tokens each, with K choices. Token t of the rank at place s lies in slot s * T + t of a receiver, and
its k-th choice is pair slot * K + k. Results go to position (t * COPIES + copy) * K + k of the token's own rank, where
COPIES ranks hold a slice of each expert.

`peers` [W, 3] gives, for each rank: how many 16-byte pieces its mailbox lies from ours, our place in it, and its
first expert. A kernel is handed a region of our own mailbox, and adds that distance to reach another's.

The kernels that copy loop over their work, so that a few large programs can run beside the experts' products.
"""

import triton
import triton.language as tl

from dropless.kernels.triton.routing import INVALID, SKIPPED


@triton.jit
def on_rank(region: tl.tensor, peers: tl.tensor, rank: tl.tensor) -> tl.tensor:
    return region + tl.load(peers + 3 * rank) * (128 // region.dtype.element_ty.primitive_bitwidth)


@triton.jit(do_not_specialize=["T"])
def send_choices(
    ids: tl.tensor, weights: tl.tensor, peers: tl.tensor, ids_region: tl.tensor, weights_region: tl.tensor,
    positions_region: tl.tensor, positions: tl.tensor, reach: tl.tensor, T: tl.tensor,
    W: tl.constexpr, EXPERTS: tl.constexpr, COPIES: tl.constexpr, K: tl.constexpr, ALL_K: tl.constexpr,
    BLOCK_T: tl.constexpr,
) -> None:  # fmt: skip
    """Give each rank every token's choices among its EXPERTS. Note in `reach` a bit for each rank that a token needs,
    and in both `positions` where each result will come."""
    token, k = tl.program_id(0) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None], tl.arange(0, ALL_K)[None, :]
    inside = (token < T) & (k < K)
    chosen = tl.load(ids + token * K + k, inside, other=SKIPPED)
    weight = tl.load(weights + token * K + k, inside)
    needed = tl.zeros([BLOCK_T, ALL_K], tl.int64)
    for rank in range(W):
        pair = (tl.load(peers + 3 * rank + 1) * T + token) * K + k
        local = chosen - tl.load(peers + 3 * rank + 2)
        held = (local >= 0) & (local < EXPERTS)
        tl.store(on_rank(ids_region, peers, rank) + pair, tl.where(held, local, SKIPPED), inside)
        tl.store(on_rank(weights_region, peers, rank) + pair, weight, inside)
        needed |= held.to(tl.int64) << rank
    tl.store(reach + token, tl.reduce_or(needed, 1, keep_dims=True), token < T)
    for copy in range(COPIES):
        position = (token * COPIES + copy) * K + k
        noted = tl.where(chosen == SKIPPED, SKIPPED, tl.where(needed != 0, position, INVALID))
        tl.store(positions + position, noted, inside)
        tl.store(positions_region + position, noted, inside)


@triton.jit(do_not_specialize=["T"])
def send_tokens(
    x: tl.tensor, reach: tl.tensor, peers: tl.tensor, region: tl.tensor, T: tl.tensor,
    W: tl.constexpr, WIDTH: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_W: tl.constexpr,
) -> None:  # fmt: skip
    """Read each token once, and write it once to each rank that it needs."""
    across: tl.constexpr = (WIDTH + BLOCK_W - 1) // BLOCK_W
    for block in range(tl.program_id(0), tl.cdiv(T, BLOCK_T) * across, tl.num_programs(0)):
        token = (block // across * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]).to(tl.int64)
        column = block % across * BLOCK_W + tl.arange(0, BLOCK_W)[None, :]
        inside = (token < T) & (column < WIDTH)
        needed = tl.load(reach + token, token < T, other=0)
        values = tl.load(x + token * WIDTH + column, inside)
        for rank in range(W):
            slot = tl.load(peers + 3 * rank + 1) * T + token
            tl.store(on_rank(region, peers, rank) + slot * WIDTH + column, values, inside & ((needed >> rank) % 2 != 0))


@triton.jit(do_not_specialize=["first", "later", "total"])
def cut_rounds(
    offsets: tl.tensor, busiest: tl.tensor, pairs: tl.tensor, weights: tl.tensor,
    round_offsets: tl.tensor, own_busiest: tl.tensor, slots: tl.tensor, own_weights: tl.tensor, own_pairs: tl.tensor,
    first: tl.tensor, later: tl.tensor, total: tl.tensor,
    START: tl.constexpr, EXPERTS: tl.constexpr, SORTED: tl.constexpr, PITCH: tl.constexpr, ALL_SORTED: tl.constexpr,
    K: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Of the SORTED experts, copy out the rows of the EXPERTS from START on, with each row's slot. Write those
    experts' offsets within each round: one of `first` rows, then `later`."""
    row, base = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.load(offsets + START)
    live = row < tl.minimum(tl.load(offsets + START + EXPERTS) - base, total)
    pair = tl.load(pairs + base + row, live, other=0)
    tl.store(slots + row, pair // K, row < total)
    tl.store(own_pairs + row, pair, live)
    tl.store(own_weights + row, tl.load(weights + base + row, live), live)
    if tl.program_id(0) == 0:
        expert = tl.arange(0, ALL_SORTED)
        ranked = tl.load(busiest + expert, expert < SORTED, other=-1) - START
        ours = (ranked >= 0) & (ranked < EXPERTS)
        tl.store(own_busiest + tl.cumsum(ours.to(tl.int32), 0) - 1, ranked, ours)
        whole = tl.load(offsets + START + expert, expert <= EXPERTS) - base
        tl.store(round_offsets + expert, tl.minimum(whole, first), expert <= EXPERTS)
        for number in range(tl.cdiv(total - first, later)):
            within = tl.minimum(tl.maximum(whole - first - number * later, 0), later)
            tl.store(round_offsets + (number + 1) * PITCH + expert, within, expert <= EXPERTS)


@triton.jit(do_not_specialize=["T", "copy"])
def send_sums(
    values: tl.tensor, rows: tl.tensor, peers: tl.tensor, region: tl.tensor, positions_region: tl.tensor,
    count: tl.tensor, T: tl.tensor, copy: tl.tensor,
    W: tl.constexpr, COPIES: tl.constexpr, K: tl.constexpr, ALL_K: tl.constexpr, WIDTH: tl.constexpr,
    BLOCK_W: tl.constexpr,
) -> None:  # fmt: skip
    """Send a slot's sum over its `rows` below `count` to the position of the first, and cross out the others'.

    Neighbouring programs serve different ranks, so that all links carry data at once."""
    across: tl.constexpr = (WIDTH + BLOCK_W - 1) // BLOCK_W
    part, source = tl.program_id(0) % across, tl.program_id(0) // across % W
    token, k = (tl.program_id(0) // (across * W)).to(tl.int64), tl.arange(0, ALL_K)
    row = tl.load(rows + (source * T + token) * K + k, k < K, other=SKIPPED)
    live = (row >= 0) & (row < tl.load(count))
    first = tl.min(tl.where(live, k, K), 0)
    if first < K:
        column, position = part * BLOCK_W + tl.arange(0, BLOCK_W), (token * COPIES + copy) * K
        destination = on_rank(region, peers, source) + (position + first) * WIDTH + column
        tl.store(on_rank(positions_region, peers, source) + position + k, SKIPPED, live & (k > first) & (part == 0))
        total, choice = tl.zeros([BLOCK_W], tl.float32), first
        while choice < K:
            own = tl.sum(tl.where(k == choice, row, 0), 0).to(tl.int64)
            total += tl.load(values + own * WIDTH + column, column < WIDTH)
            choice = tl.min(tl.where(live & (k > choice), k, K), 0)
        tl.store(destination, total, column < WIDTH)


@triton.jit(do_not_specialize=["T", "copy"])
def send_rows(
    values: tl.tensor, numbers: tl.tensor, pairs: tl.tensor, count: tl.tensor, peers: tl.tensor, region: tl.tensor,
    numbers_region: tl.tensor, T: tl.tensor, copy: tl.tensor,
    COPIES: tl.constexpr, K: tl.constexpr, WIDTH: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_W: tl.constexpr,
) -> None:  # fmt: skip
    """Send each of the first `count` rows, and its entry of `numbers` unless that is None, to its pair's position."""
    across: tl.constexpr = (WIDTH + BLOCK_W - 1) // BLOCK_W
    num_rows = tl.load(count)
    blocks = tl.cdiv(num_rows, BLOCK_T) * across
    for block in range(tl.program_id(0), blocks, tl.num_programs(0)):
        row = (block // across * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]).to(tl.int64)
        column = block % across * BLOCK_W + tl.arange(0, BLOCK_W)[None, :]
        inside = (row < num_rows) & (column < WIDTH)
        pair = tl.load(pairs + row, row < num_rows, other=0)
        loaded = tl.load(values + row * WIDTH + column, inside)
        source, position = pair // K // T, ((pair // K % T * COPIES + copy) * K + pair % K).to(tl.int64)
        tl.store(on_rank(region, peers, source) + position * WIDTH + column, loaded, inside)
        if numbers is not None:
            once = (row < num_rows) & (block % across == 0)
            tl.store(on_rank(numbers_region, peers, source) + position, tl.load(numbers + row, once), once)
