"""Run the real training step in a layout, and hold every rank's results against one fp32 process on the first.

There are two steps. The first starts from the seed on both sides. Before the second the reference takes over the
layout's weights, as Adam turns the rounding of a tiny gradient into a whole step. So the second shows whether what the
optimizer wrote is what gets computed with, and whether anything was left over from the first.
"""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple, cast

import torch
import torch.distributed as dist
from torch import Tensor

from dropless.kernels.cross_entropy import IGNORED
from dropless.parallel import Microbatch, ParallelModel, Shard
from dropless.params import named_tensors
from dropless.tools.verify.reference import Reference, ReferenceStep
from dropless.tools.verify.replay import Replay
from dropless.tools.verify.update import TOLERANCE, update_errors
from dropless.train.build import build_model
from dropless.train.cluster.agreement import on_every_rank, on_first_rank
from dropless.train.job import Job
from dropless.train.optimizer import build_optimizer
from dropless.train.step import StepResult, train_step

STEPS = 2
_REPLAYS = 4  # enough for replicas to use a graph too
_LEARNING_RATE = 1e-3
_EIGHT_BIT_LEARNING_RATE = 2e-3  # a whole step of e4m3 for a weight of 0.02, so that a stale cast shows


class Tolerances(NamedTuple):
    """Relative errors, and the share of the choices of experts that may be overruled."""

    gradient: float
    loss: float
    routing: float


# A lost or doubled reduction makes an error of 0.5 or more.
TOLERANCES = {"float32": Tolerances(1e-4, 1e-4, 2e-3), "bfloat16": Tolerances(5e-2, 5e-3, 5e-2)}
EIGHT_BIT_TOLERANCES = Tolerances(0.25, 1e-2, 0.15)  # rounding to 8 bits alone moves gradients by about 0.1
# Rounding is nearly orthogonal to a gradient that has many values and sums many tokens, and so moves its norm by only
# 0.01 or 0.02. A wrong scale moves the norm by all of its error.
_NORM_TOLERANCE, _MANY_VALUES, _MANY_TOKENS = 5e-2, 10_000, 64
_FEW_VALUES = 32


class Difference(NamedTuple):
    name: str
    value: float
    expected: float
    error: float
    tolerance: float

    @property
    def excess(self) -> float:
        """Above 1 is a failure."""
        return math.inf if math.isnan(self.error) else self.error / self.tolerance


class Comparison(NamedTuple):
    totals: list[Difference]
    tensors: list[Difference]

    @property
    def failures(self) -> list[Difference]:
        """Of the earliest step that fails, the worst parameters come first."""
        failed = [(row, rows is self.totals) for rows in self for row in rows if row.excess > 1]
        failed.sort(key=lambda pair: (pair[0].name.partition(":")[0], pair[1], -pair[0].excess))
        return [row for row, _ in failed]


class _WatchedOptimizer:
    """Keeps the gradients that it was given, which the update wipes."""

    def __init__(self, model: ParallelModel, job: Job) -> None:
        self._optimizer, self._watched = build_optimizer(model, job.config), model.shards
        self.state = self._optimizer.state
        self.gradients: dict[str, Tensor] = {}

    def step(self, lr: float, gradient_norm: Tensor, finite: Tensor) -> None:
        sums = ((shard.name, shard.gradient) for shard in self._watched)
        self.gradients = {name: total.to(torch.float32, copy=True) for name, total in sums if total is not None}
        self._optimizer.step(lr, gradient_norm, finite)


def compare(job: Job, device: torch.device) -> Comparison:
    """Call on every rank; all get the same result."""
    allowed, rate = TOLERANCES[str(job.execution.dtype).removeprefix("torch.")], _LEARNING_RATE
    if in_8_bits := job.config.quantize.recipe is not None:
        allowed, rate = EIGHT_BIT_TOLERANCES, _EIGHT_BIT_LEARNING_RATE
    # A batch this small would never pay for a loan of experts.
    model = build_model(replace(job, execution=replace(job.execution, loan_cost=0)), device)
    graphs, model.graphs = model.graphs, None  # They would not run the hooks that impose the reference's routing.
    model.initialize(job.config.debug.seed)
    optimizer, replay = _WatchedOptimizer(model, job), Replay(model)
    reference = Reference(job, device) if model.mesh.world.rank == 0 else None
    size = job.config.training.local_batch_size
    starts = range(0, job.microbatches * size, size)
    sequences = [range(first := model.data_rank * starts.stop + start, first + size) for start in starts]
    large = {name for name, param in model.params.items() if param.size >= _MANY_VALUES}

    totals, tensors = [], []
    for step in range(1, STEPS + 1):
        if step > 1:
            _hand_weights_over(model, reference)
        batch = _global_batch(job, step, device)
        expected = _shared_step(reference, batch)
        microbatches = [batch.rows(rows.start, rows.stop) for rows in sequences]
        figures = []
        if step > 1 and job.config.validation.enable:
            replay.expect(expected.choices, sequences)
            total, count = model.evaluate(microbatches)
            figures.append(_relative("validation loss", float(total / count), expected.loss, allowed.loss))
        replay.expect(expected.choices, sequences)
        figures += _figures(train_step(model, optimizer, microbatches, rate), expected, allowed)
        norm = expected.gradient_norm
        found = _tensor_differences(model, optimizer.gradients, reference, norm, allowed.gradient, pool=in_8_bits)
        norms = [_of_norm(row, norm) for row in found if row.name in large]
        if in_8_bits and norms and batch.tokens.numel() >= _MANY_TOKENS:
            figures.append(_worst(norms))
        totals += _of_step(step, figures)
        tensors += _of_step(step, found)

    overruled, choices = model.mesh.world.sum_(replay.tally).tolist()
    if choices:  # One is always allowed, however few there are.
        share = Difference("tokens routed otherwise", overruled, 0, overruled / choices, allowed.routing + 1 / choices)
        totals.append(share)
    if graphs is not None:
        model.graphs, same = graphs, sequences[:1] * _REPLAYS
        error = _error_of_replays(model, microbatches[0], lambda: replay.expect(expected.choices, same))
        totals.append(Difference("CUDA graph's gradients", error, 0, error, allowed.gradient))
    if job.config.optimizer.name == "Muon" and (errors := update_errors(model, job.config)):
        rows = (Difference(f"Muon's update, at worst of {name}", e, 0, e, TOLERANCE) for name, e in errors.items())
        totals.append(_worst(rows))
    return Comparison([_worst(rows) for rows in zip(*on_every_rank(lambda: totals), strict=True)], tensors)


def _figures(result: StepResult, expected: ReferenceStep, allowed: Tolerances) -> Iterator[Difference]:
    """As this rank has them."""
    yield _relative("loss", float(result.loss), expected.loss, allowed.loss)
    yield _relative("gradient norm", float(result.grad_norm), expected.gradient_norm, allowed.gradient)
    if expected.balancing_loss:
        balancing = sum(float(layer.aux_loss + layer.z_loss) for layer in result.balance.values())
        yield _relative("balancing losses", balancing, expected.balancing_loss, allowed.gradient)
    if counts := expected.tokens_per_expert.items():
        wrong = sum(float((result.balance[name].tokens_per_expert.cpu() - count).abs().sum()) for name, count in counts)
        yield Difference("miscounted tokens", wrong, 0, wrong, 0.5)


def _of_step(step: int, rows: list[Difference]) -> list[Difference]:
    return [row._replace(name=f"step {step}: {row.name}") for row in rows]


def _worst(rows: Iterable[Difference]) -> Difference:
    return max(rows, key=lambda row: row.excess)


def _error_of_replays(model: ParallelModel, batch: Microbatch, expect_routing: Callable[[], None]) -> float:
    """The same step twice: launched kernel by kernel, and then replayed. One microbatch, repeated, has one routing."""
    sums = [shard.gradient for shard in model.shards if shard.gradient is not None]
    steps = []
    for _ in range(2):
        expect_routing()
        model.forward_backward([batch] * _REPLAYS)
        steps.append([total.clone() for total in sums])
        for total in sums:
            total.zero_()
    model.release_cuda_graphs()
    errors = [(new - old).norm() / old.norm().clamp(min=1e-30) for old, new in zip(*steps, strict=True)]
    return float(torch.stack(errors).max())


def _global_batch(job: Job, step: int, device: torch.device) -> Microbatch:
    """Random tokens. Sequences predict unequal numbers of them, so that a mean of means would show."""
    generator = torch.Generator().manual_seed(step)
    sequences, length = job.config.training.global_batch_size, job.config.training.seq_len
    text = torch.randint(job.model.vocab_size, (sequences, length + 1), generator=generator)
    skipped = torch.arange(length) < torch.randint(length // 2 + 1, (sequences, 1), generator=generator)
    documents = (torch.rand(sequences, length, generator=generator) < 3 / length).cumsum(1)
    return Microbatch(
        text[:, :-1].contiguous(),
        text[:, 1:].masked_fill(skipped, IGNORED),
        documents if job.model.attention_mask == "document" else None,
    ).to(device)


def _shared_step(reference: Reference | None, batch: Microbatch) -> ReferenceStep:
    return on_first_rank(lambda: cast(Reference, reference).step(batch))


def _hand_weights_over(model: ParallelModel, reference: Reference | None) -> None:
    shards = {shard.name: shard for shard in (*model.shards, *model.buffers)}
    state = {} if reference is None else named_tensors(reference.model)
    for name, param in model.params.items():
        if name in model.execution.freeze:
            continue
        whole = torch.zeros(param.shape, device=model.device)
        for piece in shards[name].pieces if name in shards else ():
            if piece.primary:
                whole[piece.whole] += shards[name].master[piece.local]
        if model.mesh.world.group is not None:
            dist.reduce(whole, 0, group=model.mesh.world.group)
        if reference is not None:
            state[name].detach().copy_(whole)


def _scale(size: float, whole: float = 1.0) -> float:
    """What an error is relative to. A value that is zero but for rounding has the rounding errors of the terms that
    cancelled in it, which are taken to be a hundredth of `whole`."""
    return size if size > 1e-7 * whole else 1e-2 * whole


def _relative(name: str, value: float, expected: float, tolerance: float) -> Difference:
    return Difference(name, value, expected, abs(value - expected) / _scale(abs(expected)), tolerance)


def _of_norm(row: Difference, whole: float) -> Difference:
    error = abs(row.value - row.expected) / _scale(row.expected, _scale(whole))
    return Difference(f"norm of {row.name}", row.value, row.expected, error, _NORM_TOLERANCE)


def _tensor_differences(
    model: ParallelModel,
    gradients: dict[str, Tensor],
    reference: Reference | None,
    norm: float,
    tolerance: float,
    pool: bool,
) -> list[Difference]:
    """Of each gradient and each selection bias: of the whole tensor, or of a copy of part of it if that is worse.

    A gradient of a few values can be small by chance, while its rounding errors are not. With `pool`, those of all
    layers count as one tensor.
    """
    shards = {shard.name: shard for shard in (*model.shards, *model.buffers)}
    shapes = {name: param.shape for name, param in model.params.items() if name not in model.execution.freeze}
    squares: dict[str, Tensor] = {}
    biases = {name for name in shapes if model.params[name].is_buffer}
    for name, shape in shapes.items():
        is_bias = name in biases
        whole = torch.zeros(shape, device=model.device)
        if reference is not None:
            tensor = reference.model.get_buffer(name) if is_bias else reference.model.get_parameter(name).grad
            whole += 0 if tensor is None else tensor
        if model.mesh.world.group is not None:
            dist.broadcast(whole, 0, group=model.mesh.world.group)
        shard = shards.get(name)
        own = _squares(shard, shard.master[()] if shard and is_bias else gradients.get(name), whole)
        pooled = pool and not is_bias and whole.numel() < _FEW_VALUES
        key = re.sub(r"^layers\.\d+", "layers.*", name) if pooled else name
        squares[key] = own + squares.get(key, 0)
    tables = torch.stack(on_every_rank(torch.stack(list(squares.values())).cpu))  # [ranks, tensors, 4]
    expected, worst_copy = tables[..., :2].amax(0).sqrt().T
    value, difference = tables[..., 2:].sum(0).sqrt().T
    scales = [_scale(size, _scale(norm)) for size in expected.tolist()]
    errors = torch.maximum(difference, worst_copy) / expected.new_tensor(scales)
    rows = zip(squares, value.tolist(), expected.tolist(), errors.tolist(), strict=True)
    return [Difference(*row, 1e-4 if row[0] in biases else tolerance) for row in rows]


def _squares(shard: Shard | None, local: Tensor | None, whole: Tensor) -> Tensor:
    """Sums of squares: of `whole`, of all this rank's errors, and of its primary pieces and their errors."""
    squares = whole.new_zeros(4, dtype=torch.float64)
    squares[0] = whole.square().sum()
    if shard is not None and local is not None:
        for piece in shard.pieces:
            error = (local[piece.local] - whole[piece.whole]).square().sum()
            squares[1] += error
            if piece.primary:
                squares[2:] += torch.stack([local[piece.local].square().sum(), error])
    return squares
