"""One rank's part of a model: cut from the whole while that has no values, then given memory and filled."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, nn

from dropless.kernels.packed import Packed
from dropless.messages import DroplessError, notice
from dropless.models.boxes import Box, overlap
from dropless.models.build import Edit, empty_model
from dropless.models.config import ModelConfig
from dropless.models.embedding import Embedding
from dropless.models.initial import initial_box
from dropless.models.sizes import state_shapes
from dropless.models.transformer import Transformer
from dropless.models.tuning import pack, packable
from dropless.moe import Experts, MoE
from dropless.moe.adapters import TunedLinear
from dropless.moe.balance import Balance
from dropless.parallel.dispatch import Dispatcher
from dropless.parallel.dispatch.choice import lending_if_possible, mailboxes_if_chosen
from dropless.parallel.dispatch.lending import Lending
from dropless.parallel.execution import Execution
from dropless.parallel.layout import Layout
from dropless.parallel.mesh import Mesh
from dropless.parallel.placing import ENDS, held_ends, home_of
from dropless.parallel.sequence import share_sequences
from dropless.parallel.shards import Placement, Shard, even_run
from dropless.parallel.stage import Stage
from dropless.parallel.weights import Weights, keep_on_host
from dropless.params import params_of
from dropless.precision.modules import Float8Experts


class LocalModel:
    """All ranks make it together. What one refuses, all do.

    Args:
        convert: changes the Transformer in place while it is on the meta device and still whole.
        edit, seed: a user's change to the model, made before `convert`, and the seed of what it draws at random.

    Attributes:
        module: the Transformer. In one process it is whole, and can be called.
        params: the declarations of the whole model, by state-dict name.
        homes: where each of this rank's parameters lies in the whole, and who else holds it.
        shards, buffers: this rank's parts of the parameters, and the buffers of its layers.
    """

    def __init__(
        self,
        config: ModelConfig,
        layout: Layout,
        device: torch.device | str,
        execution: Execution,
        convert: Callable[[Transformer], object] | None,
        edit: Edit | None,
        seed: int,
    ) -> None:
        layout.check(config)
        self.config, self.layout, self.device = config, layout, torch.device(device)
        self.mesh, self.module = Mesh(layout, self.device.type), empty_model(config, edit, seed)
        if convert is not None:
            convert(self.module)
        self.params, self._edited = params_of(self.module), edit is not None
        named = self.module.named_parameters()
        frozen = tuple(name for name, tensor in named if not tensor.requires_grad or name in execution.freeze)
        self.execution = dataclasses.replace(execution, freeze=frozen)
        self._experts_by_layer: dict[str, int] = {}
        for name, module in self.module.named_modules():
            if isinstance(module, Balance):
                module.averages_sequences = False
                self._experts_by_layer[name.rpartition(".")[0]] = module.num_experts

        self._reads_on_host, self._lending = self._connect_experts()
        self.stages = self._keep_own_stages()
        self._keep_own_parameters()
        self._fsdp: list[Any] = []  # its modules
        if any(home.sharded for home in self.homes.values()):
            from dropless.parallel.data import shard_stage  # FSDP takes seconds to import

            policy = execution.reshard_after_forward
            reshard = policy == "always" or (policy == "default" and layout.pipeline == 1)
            for stage in self.stages:
                self._fsdp += shard_stage(stage, self.mesh, execution.dtype, reshard)

    def _connect_experts(self) -> tuple[bool, Lending | None]:
        """Give each layer its dispatcher. Returns whether any reads sizes on the host, and what lends experts."""
        how, group, copies = self.execution, self.mesh.expert.group, self.layout.expert_tensor
        if group is None:
            return False, None
        blocks = self.module.layers.items()
        layers: dict[int, Any] = {int(layer): block.moe for layer, block in blocks if block.moe is not None}
        for layer, moe in layers.items():
            if not isinstance(moe, MoE):
                raise DroplessError(f"Expert parallelism needs layers.{layer}.moe to be a dropless.MoE.")
        like, timeout = torch.empty(0, dtype=how.dtype, device=self.device), timedelta(seconds=how.timeout_seconds)
        if mailboxes := mailboxes_if_chosen(how.dispatch, list(layers.values()), group, copies, like, timeout):
            from dropless.parallel.dispatch.peer import PeerDispatcher  # needs Triton

        lending = None
        if how.lends(peer=mailboxes is not None):
            lending = lending_if_possible(list(layers.values()), group, copies, mailboxes, self.device, how.loan_cost)
        for layer, moe in layers.items():
            moe.experts.first_bias_column = even_run(moe.dim, copies, self.mesh.expert.rank % copies).start
            if mailboxes and isinstance(moe.experts, Float8Experts):
                moe.experts.keeps_transposed = False  # They are cast while the gradients travel.
            if mailboxes:
                moe.dispatcher = PeerDispatcher(mailboxes, not how.recomputes(layer), lending)
            else:
                moe.dispatcher = Dispatcher(group, copies, lending=lending)
        return bool(layers) and not mailboxes, lending

    def _keep_own_stages(self) -> list[Stage]:
        """Share out the sequences, and delete other pipeline ranks' modules."""
        model, (ranks, rank, _) = self.module, self.mesh.pipeline
        dealt = self.layout.stages(self.config.n_layers, self.config.mtp_layers)
        # Any block may use a module that an edit put on the model itself, so every pipeline rank keeps a copy.
        for name in self.params:
            if "." not in name:
                raise DroplessError(f"{name} lies on the model itself; put it in a module, or on the block using it.")
            if name.partition(".")[0] not in (*ENDS, "layers") and len(dealt) > ranks:
                raise DroplessError(f"{name} belongs to no stage of an interleaved pipeline; put it on a block.")
        share_sequences(model, self.mesh)
        own = itertools.chain(*dealt[rank::ranks])
        model.layers = nn.ModuleDict({str(layer): model.layers[str(layer)] for layer in own})
        for name, needed in held_ends(model, rank == 0, rank == ranks - 1).items():
            if not needed:
                setattr(model, name, None)
        numbers, last = range(rank, len(dealt), ranks), len(dealt) - 1
        return [Stage(model, dealt[n], n == 0, n == last, self.execution, self._edited) for n in numbers]

    def _keep_own_parameters(self) -> None:
        """Cut each to what this rank multiplies by. Packed weights are no parameters, and FSDP does not cut them."""
        model, how, frozen = self.module, self.execution, set(self.execution.freeze)
        place = functools.partial(home_of, mesh=self.mesh, keep_gathered=how.keep_gathered)
        self.homes = {
            name: place(name, self.params[name], trained=name not in frozen, tied=self.config.embeds_at_the_end)
            for name, _ in model.named_parameters()
        }
        for path, module in model.named_modules():
            if isinstance(module, TunedLinear) and len(module.rows) > 1:
                weight, runs = self.params[f"{path}.weight"], self.homes[f"{path}.weight"].computed.runs[0]
                own = [range(start, start + length) for start, length, _ in runs]
                module.rows = {key: sum(len(overlap(rows, weight.rows_of(key))) for rows in own) for key in module.rows}
        self._packed: list[tuple[str, Packed, Placement]] = []
        for name in packable(model):
            placement = self.homes.pop(name).computed
            (columns,) = placement.runs[-1]
            packed = pack(model, name, self.params[name], placement.local_shape, columns.start)
            self._packed.append((name, packed.to(how.dtype), placement))
        for name, home in self.homes.items():
            path, _, attribute = name.rpartition(".")
            module, shape, trained = model.get_submodule(path), home.computed.local_shape, name not in frozen
            local = torch.empty(shape, dtype=torch.float32 if home.sharded and trained else how.dtype, device="meta")
            setattr(module, attribute, nn.Parameter(local, requires_grad=trained))
            if isinstance(module, nn.Linear) and attribute == "weight":
                module.out_features, module.in_features = shape

    @torch.no_grad()
    def allocate(self) -> None:
        """Take memory for the local shards. Their values come from `initialize` or `load`."""
        for stage in self.stages:
            stage.to_empty(device=self.device)
        looked_up = "embedding.weight" in self.execution.freeze and not self.config.tie_embeddings
        if self.execution.offload and looked_up and self.device.type == "cuda" and self.layout.world_size == 1:
            keep_on_host(self.module.get_parameter("embedding.weight"))
        self._weights, self._ungathered = Weights(self.module, self.homes, self.execution.sum_dtype), True
        self.shards, sums = self._weights.shards, self._weights.sums
        self.buffers = [self._buffer(name, buffer) for name, buffer in self.module.named_buffers()]
        for name, module in self.module.named_modules():
            if isinstance(module, Experts):
                module.gradient_sums = (sums.get(f"{name}.gate_up"), sums.get(f"{name}.down"))
            elif isinstance(module, Embedding):
                module.gradient_sum = sums.get(f"{name}.weight")
        for stage in self.stages:
            stage.output_sum = sums.get("embedding.weight" if self.config.tie_embeddings else "output.weight")
            if self._fsdp:  # A pipeline schedule drops the gradients when it starts up.
                stage.register_forward_pre_hook(self._weights.attach_sums)

    def _buffer(self, name: str, buffer: Tensor) -> Shard:
        """Every rank that has a buffer has all of it. The first one's is saved."""
        shape, on_one_stage = self.params[name].shape, name.startswith(("layers.", "norm.", "output."))
        holders = self.mesh.stage if on_one_stage else self.mesh.world
        return Shard(name, shape, Placement.whole(shape).pieces(primary=holders.rank == 0), buffer)

    def initialize(self, seed: int) -> None:
        """The values that one process would start from."""
        self._fill(lambda name, box: initial_box(self.params[name], seed, name, box, self.device))

    def load(self, read: Callable[[str, Box], Tensor], seed: int = 0) -> None:
        """Fill the parameters and buffers from `read(name, box)`, which is asked only for this rank's boxes.

        Those that the edit added or reshaped get their initial values instead.
        """
        stored = state_shapes(self.config)
        new = [name for name, param in self.params.items() if stored.get(name) != param.shape]
        if new:
            notice(f"{len(new)} tensors of the edited model, such as {new[0]}, start from their initial values.")

        def values(name: str, box: Box) -> Tensor:
            return initial_box(self.params[name], seed, name, box, self.device) if name in new else read(name, box)

        self._fill(values)

    @torch.no_grad()
    def _fill(self, values: Callable[[str, Box], Tensor]) -> None:
        for shard in (*self.shards, *self.buffers):
            for piece in shard.pieces:
                shard.master[piece.local] = values(shard.name, piece.whole)
        for name, packed, placement in self._packed:
            for piece in placement.pieces(primary=True):
                packed.fill(functools.partial(values, name), piece.local[:-1], piece.whole[:-1])
        self._ungathered = True

    def gather_weights(self) -> None:
        """After writing to the shards. Until then, others' rows of `module` are old."""
        self._ungathered = True
        self._gather_if_stale()

    def _gather_if_stale(self) -> None:
        if self._ungathered:
            self._weights.gather()
            self._ungathered = False
