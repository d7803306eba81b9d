"""`dropless bench`: do the dispatches agree on this node, and how fast are its links and a few real layers?"""

import copy
import dataclasses
import functools
import importlib.metadata
import platform
import time
from collections import Counter
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor

from dropless import __version__
from dropless.messages import DroplessError
from dropless.models.config import ModelConfig
from dropless.models.families import get_flavor
from dropless.moe import Experts, MoE, layer
from dropless.parallel import Execution, Layout, Microbatch, ParallelModel
from dropless.parallel.dispatch import Dispatcher
from dropless.parallel.dispatch.choice import mailboxes_if_chosen
from dropless.train.cluster import ranks
from dropless.train.cluster.launch import local_device

if TYPE_CHECKING:
    from dropless.parallel.dispatch.mailboxes import Mailboxes

_SMALL = {"dim": 256, "n_heads": 2, "n_kv_heads": 2, "expert_dim": 128, "top_k": 2, "n_layers": 1, "vocab_size": 256}
# In bf16 each path rounds its sums at other places. One lost pair of a token's eight is about ten times as much.
_TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 2e-2}


def bench(small: bool, compile: bool, timeout_seconds: int) -> bool:
    """Call on every rank, of two or more. Prints the report on the first, and returns on all whether it passed."""
    device, world_size = local_device(), dist.get_world_size()
    on_gpus = device.type == "cuda"
    shared = on_gpus and len(set(ranks.cards(world_size))) < world_size
    small = small or shared or not on_gpus
    model, tokens = _model(small, world_size), 256 if small else 4096
    like = torch.empty(tokens, model.dim, dtype=torch.bfloat16 if on_gpus else torch.float32, device=device)

    _say(*_machine(on_gpus, world_size))
    if small:
        why = "The ranks share a GPU" if shared else "The sizes are small" if on_gpus else "These are CPUs"
        _say(f"{why}, so the speeds mean nothing for a real run.")
    mailboxes = _mailboxes(like, timedelta(seconds=timeout_seconds), insist=shared)

    allowed, passed = _TOLERANCES[like.dtype], True
    _say(f"\nThe worst relative error of outputs and gradients, on any rank ({allowed:.0e} is allowed)")
    for name, error in _differences(model, like, mailboxes):
        _say(f"  {name:<66} {error:8.1e}" + "  DISAGREES" * (error > allowed))
        passed &= error <= allowed

    _say("\nLinks, in GB/s that each rank sends to others")
    for name, rate in _link_rates(like, model, mailboxes, repeats=2 if small else 20):
        _say(f"  {name:<66} {rate:8.1f}")

    sizes = f"dim {model.dim}, {model.num_experts} experts of width {model.expert_dim}, top {model.top_k}"
    _say(
        f"\nTokens/s for each rank, in {model.n_layers} layer(s) of {'a small ' * small}Qwen3-30B-A3B ({sizes})",
        f"Forward and backward, {'' if compile else 'not '}compiled, {tokens} tokens a microbatch, --ep {world_size}",
    )
    how = Execution(like.dtype, compile, keep_gathered=True, cuda_graph=True, timeout_seconds=timeout_seconds)
    for dispatch in ("collective", "peer") if mailboxes else ("collective",):
        speed, loss = _tokens_per_second(model, like, dataclasses.replace(how, dispatch=dispatch), 2 if small else 16)
        name = f"{'peer, in a CUDA graph' if dispatch == 'peer' else dispatch} (loss {loss:.4f})"
        _say(f"  {name:<64} {speed:10,.0f}")

    _say("\nPASSED" if passed else "\nFAILED: the results differ. Please report this, with all of the above.")
    _meet(device)  # A launcher ends all ranks as soon as one fails.
    return passed


def _say(*lines: str) -> None:
    if dist.get_rank() == 0:
        print(*lines, sep="\n", flush=True)


def _model(small: bool, world_size: int) -> ModelConfig:
    """With a small vocabulary, so that the layers take the time, and with experts that any ranks can share out."""
    model = dataclasses.replace(get_flavor("qwen3", "30B-A3B"), n_layers=4, vocab_size=2048, attention_mask="causal")
    if small:
        return dataclasses.replace(model, num_experts=4 * world_size, **_SMALL)  # type: ignore[arg-type]
    return dataclasses.replace(model, num_experts=max(1, model.num_experts // world_size) * world_size)


def _machine(on_gpus: bool, world_size: int) -> list[str]:
    versions = [f"dropless {__version__}", f"Python {platform.python_version()}", f"torch {torch.__version__}"]
    hardware = f"{platform.machine()} CPUs"
    if on_gpus:
        versions += [f"CUDA {torch.version.cuda}", f"NCCL {'.'.join(map(str, torch.cuda.nccl.version()))}"]
        versions += [f"Triton {found.version}" for found in importlib.metadata.distributions(name="triton")]
        cards = set(ranks.cards(world_size))
        kinds = Counter(f"{card.name} ({card.memory / 2**30:.0f} GiB)" for card in cards)
        hardware = ", ".join(f"{count} x {kind}" for kind, count in sorted(kinds.items()))
        hardware += f" in {len({card.host for card in cards})} node(s)"
    return [f"{world_size} ranks on {hardware}, over {dist.get_backend()}; {platform.platform()}", ", ".join(versions)]


def _mailboxes(like: Tensor, timeout: timedelta, insist: bool) -> "Mailboxes | None":
    """Where a run would use peer dispatch, or could be told to."""
    assert dist.group.WORLD is not None
    layers = [MoE(1, 1, 1, 1, device="meta")]
    try:
        mailboxes = mailboxes_if_chosen("peer" if insist else "auto", layers, dist.group.WORLD, 1, like, timeout)
    except DroplessError as error:
        _say(str(error))
        mailboxes = None
    if mailboxes is None:
        _say("Peer dispatch is not used here, so only the collective one is checked.")
    return mailboxes


def _differences(model: ModelConfig, like: Tensor, mailboxes: "Mailboxes | None") -> Iterator[tuple[str, float]]:
    """Each dispatch's worst error in both passes, the same on all ranks. Each brings tokens of the shape of `like`."""
    group, rank, world_size = dist.group.WORLD, dist.get_rank(), dist.get_world_size()
    assert group is not None
    torch.manual_seed(0)
    whole = Experts(model.dim, model.expert_dim, model.num_experts, device=like.device, dtype=like.dtype)
    own = copy.deepcopy(whole)
    for parameter in own.parameters():
        parameter.data = parameter.data.chunk(world_size)[rank].clone()

    torch.manual_seed(1 + rank)
    x, dy = torch.randn_like(like), torch.randn_like(like)
    scores, even = torch.rand(len(x), model.num_experts, device=x.device).topk(model.top_k)
    ids, weights = even.int(), scores.softmax(1)

    def results(dispatcher: layer.Dispatcher, experts: Experts) -> list[Tensor]:
        tokens, router_weights = x.detach().requires_grad_(), weights.detach().requires_grad_()
        y = dispatcher(experts, tokens, ids, router_weights, None)
        return [y.detach(), *torch.autograd.grad(y, [tokens, router_weights, *experts.parameters()], dy)]

    peers: dict[str, Callable[[], list[Tensor]]] = {}
    if mailboxes is not None:
        from dropless.parallel.dispatch.peer import PeerDispatcher  # needs Triton
        from dropless.parallel.dispatch.spares import PeerLending

        peers["peer"] = functools.partial(results, PeerDispatcher(mailboxes, keep=True), own)
        peers["peer in a CUDA graph"] = _captured(peers["peer"])
        lending = PeerDispatcher(mailboxes, True, PeerLending(mailboxes, like.device, cost=0))
        peers["peer, lending, in a graph"] = _captured(functools.partial(results, lending, own))

    for routing, choices in {"even routing": even, "all to one rank": even % own.down.shape[0]}.items():
        ids.copy_(choices)
        expected = results(layer.run_locally, whole)
        expected[3:] = (_summed(gradient).chunk(world_size)[rank] for gradient in expected[3:])
        collective = results(Dispatcher(group), own)
        yield f"{routing}: collective against one process", _worst_error(collective, expected)
        for name, run in peers.items():
            for _ in range(2):  # First on other values, so that nothing left in a mailbox passes for a result.
                x.neg_()
                dy.neg_()
                found = run()
            yield f"{routing}: {name} against collective", _worst_error(found, collective)


def _captured(step: Callable[[], list[Tensor]]) -> Callable[[], list[Tensor]]:
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        found = step()

    def replay() -> list[Tensor]:
        graph.replay()
        return found

    return replay


def _summed(gradient: Tensor) -> Tensor:
    total = gradient.float().contiguous()
    dist.all_reduce(total)
    return total


def _worst_error(found: list[Tensor], expected: list[Tensor]) -> float:
    """Token by token and expert by expert, against the largest of its kind, so that one wrong token shows."""

    def largest(tensor: Tensor) -> Tensor:
        return tensor.float().flatten(1).norm(dim=1).max()

    pairs = zip(found, expected, strict=True)
    errors = [largest(ours.float() - theirs) / largest(theirs).clamp(min=1e-30) for ours, theirs in pairs]
    worst = torch.stack(errors).nan_to_num(nan=torch.inf, posinf=torch.inf).max()
    dist.all_reduce(worst, dist.ReduceOp.MAX)
    return worst.item()


def _link_rates(
    like: Tensor, model: ModelConfig, mailboxes: "Mailboxes | None", repeats: int
) -> Iterator[tuple[str, float]]:
    """In GB/s, for as many bytes as when every token of `like` goes to every rank."""
    world_size, x = dist.get_world_size(), torch.zeros_like(like)
    sent = x.repeat(world_size, 1)
    to_others, size = x.nbytes * (world_size - 1) / 1e9, f"{sent.nbytes / 2**20:,.1f} MiB"
    all_to_all = functools.partial(dist.all_to_all_single, torch.empty_like(sent), sent)
    yield f"all-to-all of {size}", to_others / _seconds(all_to_all, repeats, x.device)
    all_reduce = functools.partial(dist.all_reduce, sent)
    yield f"all-reduce of {size} (bus bandwidth)", 2 * to_others / _seconds(all_reduce, repeats, x.device)
    if mailboxes is None:
        return
    regions = mailboxes.open(x, model.top_k, 0, model.num_experts // world_size)
    everywhere = x.new_full((len(x),), 2**world_size - 1, dtype=torch.int64)

    def write() -> None:
        mailboxes.send_tokens(x, everywhere, regions.tokens)
        mailboxes.barrier()

    yield f"peer writes of {size}, with a barrier", to_others / _seconds(write, repeats, x.device)


def _tokens_per_second(model: ModelConfig, like: Tensor, how: Execution, microbatches: int) -> tuple[float, float]:
    """For each rank, with the experts spread over all; and the loss."""
    world_size, seed = dist.get_world_size(), torch.Generator().manual_seed(dist.get_rank())
    parallel = ParallelModel(model, Layout(shard=world_size, expert=world_size), like.device, how)
    parallel.initialize(seed=0)
    text = torch.randint(model.vocab_size, (microbatches, 1, len(like) + 1), generator=seed).to(like.device)
    batches = [Microbatch(tokens[:, :-1], tokens[:, 1:]) for tokens in text]
    step = functools.partial(parallel.forward_backward, batches)
    loss = step().item()  # This step compiles, and the next captures the graph.
    seconds = _seconds(step, 3, like.device)
    parallel.release_cuda_graphs()
    return microbatches * len(like) / seconds, loss


def _seconds(work: Callable[[], object], repeats: int, device: torch.device) -> float:
    """For one call on the slowest rank, after one that is not timed."""
    work()
    _meet(device)
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    _meet(device)
    return (time.perf_counter() - start) / repeats


def _meet(device: torch.device) -> None:
    """Return once all ranks' devices have finished their work."""
    done = torch.zeros(1, device=device)
    dist.all_reduce(done)
    done.item()
