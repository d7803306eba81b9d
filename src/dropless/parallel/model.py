"""The model as a trainer drives it: the same calls in every layout, one process included."""

import functools
from collections.abc import Callable, Iterable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from dropless.kernels.backend import backend_name
from dropless.kernels.cross_entropy import IGNORED
from dropless.models.config import ModelConfig
from dropless.models.initial import initial_values
from dropless.models.sizes import state_shapes
from dropless.models.transformer import Block, Transformer
from dropless.moe import Experts, LayerBalance, scale_balancing_losses, update_balance
from dropless.parallel.context import Microbatch, local_batch, split_sequences
from dropless.parallel.cuda_graphs import CudaGraphs, run_passes
from dropless.parallel.dispatch import Dispatcher
from dropless.parallel.execution import Execution
from dropless.parallel.gradients import Gradients
from dropless.parallel.layout import Layout
from dropless.parallel.mesh import Mesh
from dropless.parallel.placing import home_of, replace_parameter
from dropless.parallel.shards import Placement, Shard
from dropless.parallel.stage import Stage
from dropless.parallel.tensor import split_heads_and_widths
from dropless.torch_private import many_compiled_variants


class ParallelModel:
    """This rank's part of a model. All ranks make it together and make the same calls; none reads the device.

    A parameter's compute copy and gradient sum are FSDP's where it is sharded. Otherwise they are kept here between
    steps, so that no microbatch casts a weight, and the largest gradients are added to their sums by the kernels.

    Args:
        convert: changes the Transformer in place while it is on the meta device and still whole.
        allocate: false leaves it there until `allocate` is called, which may be under a `FakeTensorMode`.

    Attributes:
        module: the Transformer. In one process it is whole, and can be called.
        shards, buffers: this rank's parts of the parameters, and the selection biases of its layers.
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
    ) -> None:
        layout.check(config)
        self.config, self.layout, self.device, self.execution = config, layout, torch.device(device), execution
        self._shapes = state_shapes(config)
        frozen = set(execution.freeze)
        self.mesh = mesh = Mesh(layout, self.device.type)
        self.data_rank, self.data_size = mesh.data_rank, layout.data_size

        dealt = layout.stages(config.n_layers)
        numbers = range(mesh.pipeline.rank, len(dealt), layout.pipeline)
        self.module = self._local_module([layer for number in numbers for layer in dealt[number]], convert)
        self._homes = {
            name: home_of(name, self._shapes[name], config, layout, mesh) for name, _ in self.module.named_parameters()
        }
        for name, home in self._homes.items():
            dtype = execution.dtype if home.storage.size == 1 else torch.float32
            local = torch.empty(home.computed.local_shape, dtype=dtype, device="meta")
            replace_parameter(self.module, name, nn.Parameter(local, requires_grad=name not in frozen))
        # Tokens are counted in the backward pass, which one process never takes through a frozen beginning. A
        # pipeline does, so those layers must be told not to count.
        trained = (name for name in self._shapes if name not in frozen and not name.endswith("selection_bias"))
        self._first_trained_layer = _depth(next(trained), config)

        self.stages = [
            Stage(self.module, dealt[number], number == 0, number == len(dealt) - 1, mesh.tensor, execution)
            for number in numbers
        ]
        self._fsdp = None
        if any(home.storage.size > 1 for home in self._homes.values()):
            from dropless.parallel import data  # FSDP takes seconds to import

            self._fsdp = data
            policy = execution.reshard_after_forward
            reshard = policy == "always" or (policy == "default" and layout.pipeline == 1)
            for stage in self.stages:
                data.shard_stage(stage, mesh, execution.dtype, reshard)
        self._graphs: CudaGraphs | None = None
        self._pipeline = None
        if layout.pipeline > 1:
            from dropless.parallel.pipeline import Pipeline

            self._pipeline = Pipeline(self.stages, layout, mesh, execution.dtype, self.device)
        if allocate:
            self.allocate()

    def _local_module(self, layers: list[int], convert: Callable[[Transformer], object] | None) -> Transformer:
        """On the meta device, with only this rank's layers and its seams filled."""
        mesh = self.mesh
        with torch.device("meta"):
            model = Transformer(self.config)
        if convert is not None:
            convert(model)
        model.layers = nn.ModuleDict({str(layer): model.layers[str(layer)] for layer in layers})
        first, last = mesh.pipeline.rank == 0, mesh.pipeline.rank == mesh.pipeline.size - 1
        for name, needed in [("embedding", first or (last and model.output is None)), ("norm", last), ("output", last)]:
            if not needed:
                setattr(model, name, None)
        split_heads_and_widths(model, mesh.tensor)
        for block in model.layers.values():
            assert isinstance(block, Block)
            split_sequences(block, mesh)
            if block.moe is not None and mesh.expert.group is not None:
                block.moe.dispatcher = Dispatcher(mesh.expert.group, copies=self.layout.expert_tensor)
        return model

    @torch.no_grad()
    def allocate(self) -> None:
        """Take memory for the local shards. Their values come from `initialize` or `load`."""
        for stage in self.stages:
            stage.to_empty(device=self.device)
            if self._fsdp is not None:
                self._fsdp.allocate_gradient_sums(stage)
        self.shards = [self._shard(name, parameter) for name, parameter in self.module.named_parameters()]
        self.buffers = [
            Shard(name, shape, Placement.whole(shape).pieces(primary=self.mesh.stage.rank == 0), buffer)
            for name, buffer in self.module.named_buffers()
            if (shape := self._shapes.get(name))
        ]
        self._gradients = Gradients(self.shards, self._homes, self.mesh, self.device)
        sums = {shard.name: shard.gradient for shard in self.shards if self._homes[shard.name].storage.size == 1}
        for name, module in self.module.named_modules():
            if isinstance(module, Experts) and f"{name}.down" in sums:
                module.gradient_sums = (sums[f"{name}.gate_up"], sums[f"{name}.down"])
        for stage in self.stages:
            stage.embedding_sum = sums.get("embedding.weight")
            stage.output_sum = sums.get("embedding.weight" if self.config.tie_embeddings else "output.weight")
        self._graphs = CudaGraphs(self.module, self.device) if self._can_capture() else None
        # NCCL must set up a group with all its ranks present, and a pipeline's first message is between two.
        self.mesh.pipeline.sum_(torch.zeros(1, device=self.device))

    def _can_capture(self) -> bool:
        """A graph can hold no read on the host, which the reference kernels make, and no other graph."""
        how = self.execution
        if not (how.cuda_graph and self.device.type == "cuda" and self.layout.world_size == 1):
            return False
        kernels = backend_name(torch.empty(0, dtype=how.dtype, device=self.device))
        return kernels != "reference" and not (how.compile and how.compile_backend == "cudagraphs")

    def _shard(self, name: str, parameter: nn.Parameter) -> Shard:
        home, gradient, compute = self._homes[name], None, None
        if home.storage.size > 1:
            master = parameter.to_local().detach()  # type: ignore[attr-defined]
            if parameter.grad is not None:
                gradient = parameter.grad.to_local()  # type: ignore[attr-defined]
        else:
            master = parameter.detach()
            if master.dtype != torch.float32:
                master, compute = torch.empty_like(master, dtype=torch.float32), master
            if parameter.requires_grad:
                gradient = torch.zeros_like(master)
                parameter.register_post_accumulate_grad_hook(functools.partial(_move_gradient, gradient))
        return Shard(name, self._shapes[name], home.pieces, master, gradient, compute)

    def initialize(self, seed: int) -> None:
        """The values that one process would start from."""
        self.load(lambda name, box: initial_values(self.config, seed, name, self._shapes[name], box, self.device))

    @torch.no_grad()
    def load(self, read: Callable[[str, tuple[slice, ...]], Tensor]) -> None:
        """Fill the parameters and biases from `read(name, box)`, which is asked only for this rank's boxes."""
        for shard in (*self.shards, *self.buffers):
            for piece in shard.pieces:
                shard.master[piece.local] = read(shard.name, piece.whole)
        self.refresh()

    @torch.no_grad()
    def refresh(self) -> None:
        """Write the compute copies, after the masters were changed by anything that did not."""
        for shard in self.shards:
            if shard.compute is not None:
                shard.compute.copy_(shard.master)

    def forward_backward(self, microbatches: Sequence[Microbatch]) -> Tensor:
        """Leave one step's gradients in the shards' sums, which must be zero, and return the global mean loss.

        All ranks pass the same number of microbatches, of the same sizes. A pipeline cuts each one further, and
        runs its schedule once for it.
        """
        microbatches = [batch.to(self.device) for batch in microbatches]
        scale = 1 / self._predicted_tokens(microbatches).clamp(min=1).float()
        sequences = self.data_size * sum(len(batch.tokens) for batch in microbatches)
        self._set_mode(training=True, scale=scale if self._graphs is None else self._graphs.scale.copy_(scale))
        one_pass = functools.partial(self._pass, sequences)
        with many_compiled_variants(self.execution.compile):
            if self._graphs is None:
                losses = run_passes(self.module, microbatches, one_pass)
            else:
                losses = self._graphs.run_passes(microbatches, one_pass)
        with torch.no_grad():
            self._gradients.finish()
            return self._total(losses)

    def _pass(self, sequences_in_step: int, batch: Microbatch, last: bool) -> list[Tensor]:
        parts = [local_batch(part, self.config, self.mesh) for part in self.pipeline_cut(batch)]
        scale_balancing_losses(self.module, len(parts[0].tokens) / sequences_in_step)
        if self._pipeline is not None:
            self.layout.check(self.config, len(batch.tokens))
            return self._pipeline.forward_backward(parts)
        (stage,) = self.stages
        if self._fsdp is not None:
            self._fsdp.sum_replicas_in_backward(stage, last)
        stage.after_backward = self._gradients.start_layer if last and self.layout.replicate > 1 else None
        stage.batches.append(parts[0])
        loss = stage(parts[0].tokens)
        loss.backward()
        return [loss.detach()]

    def release_cuda_graphs(self) -> None:
        """Give back the memory that they hold between steps."""
        if self._graphs is not None:
            self._graphs.release()

    def gradient_norm(self) -> Tensor:
        """Of the whole model, each element counted once."""
        return self._gradients.norm()

    def update_balance(self, move_bias: bool | Tensor = True) -> dict[str, LayerBalance]:
        """Once per step: move the selection biases by the global counts, and return every layer's figures."""
        figures = update_balance(self.module, self.mesh.stage.group, move_bias=move_bias)
        if self._pipeline is None or not self.config.moe_layers:
            return figures
        names = [f"layers.{layer}.moe" for layer in self.config.moe_layers]
        table = torch.zeros(len(names), self.config.num_experts + 2, dtype=torch.float64, device=self.device)
        for name, row in zip(names, table, strict=True):
            if name in figures:
                row[:-2], row[-2], row[-1] = figures[name]
        rows = zip(names, self.mesh.pipeline.sum_(table), strict=True)
        return {name: LayerBalance(row[:-2].long(), row[-2].float(), row[-1].float()) for name, row in rows}

    @torch.no_grad()
    def evaluate(self, microbatches: Iterable[Microbatch]) -> tuple[Tensor, Tensor]:
        """The summed loss and the number of predicted tokens, over all ranks. Data ranks may bring unequal numbers."""
        batches = [part for batch in microbatches for part in self.pipeline_cut(batch.to(self.device))]
        if self.mesh.stage.group is not None:
            batches = self._evened_out(batches)
        self._set_mode(training=False, scale=None)
        forward = functools.partial(self._forward_only, batches)
        losses = forward() if self._graphs is None else self._graphs.making_room(forward)
        return self._total(losses), self._predicted_tokens(batches)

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
        if self._fsdp is not None:
            for stage in self.stages:
                self._fsdp.free_gathered_weights(stage)
        return losses

    def _evened_out(self, batches: list[Microbatch]) -> list[Microbatch]:
        """Ranks meet in every layer, so those that run short go on with microbatches that predict nothing."""
        most = torch.tensor([len(batches), *(batches[0].tokens.shape if batches else (0, 0))], device=self.device)
        dist.all_reduce(most, dist.ReduceOp.MAX, self.mesh.stage.group)
        count, *shape = most.tolist()
        zeros = torch.zeros(shape, dtype=torch.int64, device=self.device)
        filler = batches[0] if batches else Microbatch(zeros, zeros)
        return batches + [filler._replace(labels=torch.full_like(filler.labels, IGNORED))] * (count - len(batches))

    def _set_mode(self, training: bool, scale: Tensor | None) -> None:
        for layer, block in self.module.layers.items():
            if block.training != (mode := training and int(layer) >= self._first_trained_layer):
                block.train(mode)
        for stage in self.stages:
            stage.scale = scale

    def pipeline_cut(self, batch: Microbatch) -> list[Microbatch]:
        """The parts that go through the model one at a time."""
        size = len(batch.tokens) if self._pipeline is None else self.layout.pipeline_microbatch_size
        return [batch.rows(start, start + size) for start in range(0, len(batch.tokens), size)]

    def _predicted_tokens(self, microbatches: Sequence[Microbatch]) -> Tensor:
        none = torch.zeros((), dtype=torch.int64, device=self.device)
        count = sum(((batch.labels != IGNORED).sum() for batch in microbatches), none)
        return self.mesh.stage.sum_(count) // self.mesh.sequence.size

    def _total(self, losses: Sequence[Tensor]) -> Tensor:
        return self.mesh.world.sum_(sum(losses, torch.zeros((), dtype=torch.float32, device=self.device)))


def _depth(name: str, config: ModelConfig) -> int:
    if name.startswith("layers."):
        return int(name.split(".")[1])
    return 0 if name == "embedding.weight" else config.n_layers


def _move_gradient(total: Tensor, parameter: Tensor) -> None:
    if parameter.grad is not None:
        total.add_(parameter.grad)
        parameter.grad = None
