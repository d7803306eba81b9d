"""The model as a trainer drives it: the same calls in every layout, one process included."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from dropless.kernels.backend import backend_name
from dropless.kernels.cross_entropy import IGNORED
from dropless.messages import notice
from dropless.models.build import Edit
from dropless.models.config import ModelConfig
from dropless.models.transformer import Transformer
from dropless.moe import LayerBalance, scale_balancing_losses, update_balance
from dropless.parallel.cuda_graphs import CudaGraphs, run_passes
from dropless.parallel.execution import Execution
from dropless.parallel.gradients import Gradients
from dropless.parallel.layout import Layout
from dropless.parallel.local import LocalModel
from dropless.parallel.sequence import Microbatch, local_batch
from dropless.parallel.stage import Criterion, Objective
from dropless.params import layer_of
from dropless.torch_private import has_hooks, many_compiled_variants

# With fewer microbatches, replicas gain more by summing their gradients behind the last one, which a graph cannot.
_LEAST_REPLAYS = 4


class ParallelModel(LocalModel):
    """Takes microbatches through this rank's part of a model. All ranks make the same calls; none reads the device.

    Args:
        allocate: false leaves it on the meta device until `allocate` is called, which may be under a `FakeTensorMode`.
        objective: takes the place of cross-entropy in training.

    Attributes:
        graphs: what replays the microbatches, or None.
        any_rank_has_hooks: set it alike on all ranks, and they sum no gradient before the backward pass has ended.
        data_rank, data_size: which of how many different batches this rank reads.
    """

    def __init__(
        self,
        config: ModelConfig,
        layout: Layout,
        device: torch.device | str,
        execution: Execution,
        convert: Callable[[Transformer], object] | None = None,
        allocate: bool = True,
        edit: Edit | None = None,
        objective: Objective | Criterion | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(config, layout, device, execution, convert, edit, seed)
        self.data_rank, self.data_size = self.mesh.data_rank, layout.data_size
        self._objective, self.criterion = objective, objective if isinstance(objective, Criterion) else None
        # Tokens are counted in the backward pass, which one process never takes through a frozen beginning. A
        # pipeline does, so those layers must be told not to count.
        trained = {name for name, param in self.params.items() if not param.is_buffer} - set(self.execution.freeze)
        depths = (layer_of(name) or 0 for name in trained if not name.startswith(("norm.", "output.")))
        self._first_trained_layer = min(depths, default=config.n_layers)
        self.graphs: CudaGraphs | None = None
        self.any_rank_has_hooks = False
        self._rows_trained: int | None = None  # in a microbatch, once peer dispatch has sized its mailboxes by it
        self._pipeline = None
        if layout.pipeline > 1:
            from dropless.parallel.pipeline import Pipeline

            self._pipeline = Pipeline(self.stages, self.mesh, execution.dtype, self.device)
        if allocate:
            self.allocate()

    @torch.no_grad()
    def allocate(self) -> None:
        super().allocate()
        self._gradients = Gradients(self.module, self._weights, self.homes, self.mesh, self.device)
        names = (self.criterion.figures if self.criterion else ()) + ("mtp_loss",) * bool(self.config.mtp_layers)
        self._figures = {name: torch.zeros((), dtype=torch.float32, device=self.device) for name in names}
        for stage in self.stages:
            stage.figures = self._figures
        self.graphs = CudaGraphs(self.module, self.device) if self._can_capture() else None
        # NCCL takes a group's buffers at first use, when it cannot have what torch has cached. It must also set up a
        # group with all its ranks present, and a pipeline's first message is between two.
        for axis in (self.mesh.pipeline, self.mesh.world):
            axis.sum_(torch.zeros(1, device=self.device))
        if self.device.type == "cuda":
            self._gradients.finish()

    def _can_capture(self) -> bool:
        """A graph can hold no read on the host, no other graph, and no Python of FSDP, a pipeline or a criterion."""
        how = self.execution
        driven = self._reads_on_host or self._fsdp or self._pipeline or self.criterion or self.mesh.sequence.size > 1
        if driven or not (how.cuda_graph and self.device.type == "cuda"):
            return False
        kernels = backend_name(torch.empty(0, dtype=how.dtype, device=self.device))
        return kernels != "reference" and not (how.compile and how.compile_backend == "cudagraphs")

    def has_hooks(self) -> bool:
        return any(map(has_hooks, self.module.modules()))

    def _graphs_to_use(self, microbatches: int) -> tuple[CudaGraphs | None, bool]:
        """A replay runs no Python. Hooks can come at any time, so each step asks again.

        Also whether sums may begin in the last backward pass. Hooks have no say in that: one rank alone may have them.
        """
        if self.graphs is None or (self.layout.replicate > 1 and microbatches < _LEAST_REPLAYS):
            return None, True
        on_all_ranks = self._edited or self._objective is not None
        if on_all_ranks or self.has_hooks():
            notice("A CUDA graph would skip your hooks, modules or objective, so none is used. That may be slower.")
            self.graphs.release()
            return None, on_all_ranks
        return self.graphs, False

    def forward_backward(self, microbatches: Sequence[Microbatch]) -> Tensor:
        """Leave one step's gradients in the shards' sums, which must be zero, and return the global mean loss.

        All ranks pass the same number of microbatches, of the same sizes. A pipeline cuts each one further, and
        runs its schedule once for it.
        """
        self._gather_if_stale()
        microbatches = [batch.to(self.device) for batch in microbatches]
        if self.criterion is not None:
            self.criterion.prepare(self, microbatches)
        self._ungathered = True
        if self.mesh.expert.size > 1 and not self._reads_on_host:
            self._rows_trained = len(microbatches[0].tokens)
        for figure in self._figures.values():
            figure.zero_()
        if self._lending is not None:
            self._lending.tally.zero_()
        per_token, per_sequence = 1 / self._count(microbatches, self._objective).clamp(min=1).float()
        graphs, sum_early = self._graphs_to_use(len(microbatches))
        self._set_mode(per_token if graphs is None else graphs.scale.copy_(per_token), self._objective)
        scale_balancing_losses(self.module, per_sequence)
        run = functools.partial(run_passes, self.module) if graphs is None else graphs.run_passes
        with many_compiled_variants(self.execution.compile):
            losses = run(microbatches, lambda batch, last: self._pass(batch, last and sum_early))
        with torch.no_grad():
            self._gradients.finish()
            return self._total(losses)

    def _pass(self, batch: Microbatch, last: bool) -> list[Tensor]:
        parts = [local_batch(part, self.config, self.mesh) for part in self.pipeline_cut(batch)]
        if self._pipeline is not None:
            return self._pipeline.forward_backward(parts)
        (stage,) = self.stages
        for unit in self._fsdp:  # Shards are summed after each microbatch, but replicas need to meet only once.
            unit.set_requires_all_reduce(last, recurse=False)
        # An edit or a hook may let a block use a later one's parameters, whose gradients are then not whole in time.
        early = last and self.layout.world_size > 1 and not (self._edited or self.any_rank_has_hooks)
        stage.after_backward = self._gradients.start_layer if early else None
        stage.batches.append(parts[0])
        loss = stage(parts[0].tokens)
        loss.backward()
        return [loss.detach()]

    def release_cuda_graphs(self) -> None:
        """Give back the memory that they hold between steps."""
        if self.graphs is not None:
            self.graphs.release()

    def figures(self) -> dict[str, Tensor]:
        """What the last `forward_backward` measured besides its loss, over all ranks."""
        return {name: self._total([figure]) for name, figure in self._figures.items()}

    def gradient_norm(self) -> Tensor:
        """Of the whole model, each element counted once."""
        return self._gradients.norm()

    def rank_loads(self) -> Tensor | None:
        """Where experts may be lent, the last step's `Lending.tally`, summed over the ranks that do lend.

        The settings alone say whether to sum, since expert groups whose GPUs differ may differ in their dispatch.
        """
        if self.layout.expert == 1 or not self.execution.lends(peer=self.execution.dispatch != "collective"):
            return None
        total = torch.zeros(3, dtype=torch.int64, device=self.device)
        return self.mesh.world.sum_(total if self._lending is None else total.copy_(self._lending.tally))

    def update_balance(self, move_bias: bool | Tensor = True) -> dict[str, LayerBalance]:
        """Once per step: move the selection biases by the global counts, and return every layer's figures."""
        figures = update_balance(self.module, self.mesh.stage.group, move_bias=move_bias)
        if self._pipeline is None or not self._experts_by_layer:
            return figures
        widths = [experts + 2 for experts in self._experts_by_layer.values()]
        table = torch.zeros(sum(widths), dtype=torch.float64, device=self.device)
        rows = dict(zip(self._experts_by_layer, table.split(widths), strict=True))
        for name, own in figures.items():
            rows[name][:-2], rows[name][-2], rows[name][-1] = own
        self.mesh.pipeline.sum_(table)
        return {name: LayerBalance(row[:-2].long(), row[-2].float(), row[-1].float()) for name, row in rows.items()}

    @torch.no_grad()
    def evaluate(
        self, microbatches: Iterable[Microbatch], objective: Objective | Criterion | None = None
    ) -> tuple[Tensor, Tensor]:
        """The summed loss and the number of predicted tokens, over all ranks. Data ranks may bring unequal numbers."""
        self._gather_if_stale()
        batches = [part for batch in microbatches for part in self.pipeline_cut(batch.to(self.device))]
        if self.mesh.stage.group is not None:
            self.release_cuda_graphs()  # One rank alone cannot start again if it finds no room beside them.
            batches = self._evened_out(batches)
        if isinstance(objective, Criterion):
            objective.prepare(self, batches)
        self._set_mode(None, objective)
        forward = functools.partial(self._forward_only, batches)
        losses = forward() if self.graphs is None else self.graphs.making_room(forward)
        return self._total(losses), self._count(batches, objective)[0]

    def _forward_only(self, batches: Sequence[Microbatch]) -> list[Tensor]:
        losses = []
        with many_compiled_variants(self.execution.compile):
            for batch in batches:
                local = local_batch(batch, self.config, self.mesh)
                if self._pipeline is None:
                    self.stages[0].batches.append(local)
                    losses.append(self.stages[0](local.tokens))
                else:
                    losses += self._pipeline.forward(local)
        for unit in self._fsdp:  # A backward pass would have freed the gathered weights.
            unit.reshard()
        return losses

    def _evened_out(self, batches: list[Microbatch]) -> list[Microbatch]:
        """Ranks meet in every layer, so those that run short go on with microbatches that predict nothing."""
        most = torch.tensor([len(batches), *(batches[0].tokens.shape if batches else (0, 0))], device=self.device)
        dist.all_reduce(most, dist.ReduceOp.MAX, self.mesh.stage.group)
        count, *shape = most.tolist()
        zeros = torch.zeros(shape, dtype=torch.int64, device=self.device)
        filler = batches[0] if batches else Microbatch(zeros, zeros)
        filler = dataclasses.replace(filler, labels=torch.full_like(filler.labels, IGNORED))
        return batches + [filler] * (count - len(batches))

    def _set_mode(self, scale: Tensor | None, objective: Objective | Criterion | None) -> None:
        training = scale is not None
        for layer, block in self.module.layers.items():
            if block.training != (mode := training and int(layer) >= self._first_trained_layer):
                block.train(mode)
        self.module.training = training
        for stage in self.stages:
            stage.ends.train(training)
            stage.scale, stage.objective = scale, objective

    def pipeline_cut(self, batch: Microbatch) -> list[Microbatch]:
        """The parts that go through the model one at a time."""
        size = self.layout.pipeline_microbatch_size if self._pipeline else len(batch.tokens)
        size = min(size, self._rows_trained or size)  # Mailboxes that validation had enlarged would never shrink.
        return [batch.rows(start, start + size) for start in range(0, len(batch.tokens), size)]

    def _count(self, microbatches: Sequence[Microbatch], objective: object) -> Tensor:
        """What the loss is a mean over, and the sequences that are not all padding, of all data ranks."""
        none = torch.zeros((), dtype=torch.int64, device=self.device)
        count = objective.count if isinstance(objective, Criterion) else lambda batch: (batch.labels != IGNORED).sum()
        tokens = sum(map(count, microbatches), none)
        sequences = none + sum(batch.count_sequences() for batch in microbatches)
        return self.mesh.stage.sum_(torch.stack([tokens, sequences])) // self.mesh.sequence.size

    def _total(self, losses: Sequence[Tensor]) -> Tensor:
        return self.mesh.world.sum_(sum(losses, torch.zeros((), dtype=torch.float32, device=self.device)))
