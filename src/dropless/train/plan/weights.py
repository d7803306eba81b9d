"""The parameters on one rank, in the groups in which FSDP gathers them. Sizes are numbers of elements."""

import functools
import math
from collections.abc import Collection
from typing import NamedTuple

from dropless.kernels.packed import BITS
from dropless.models.config import Layer, ModelConfig
from dropless.models.sizes import Shapes, model_params
from dropless.models.tuning import tuning_of
from dropless.optim.muon import suits_muon
from dropless.parallel.dispatch.loans import spare_slots
from dropless.parallel.dispatch.rounds import KEPT_LOAD
from dropless.parallel.mesh import Storage
from dropless.parallel.placing import split_placement
from dropless.params import layer_of
from dropless.train.plan.setup import Kind, Setup


class Unit(NamedTuple):
    ranks: int  # that FSDP shards it over; with 1 there is no FSDP
    owners: int  # ranks that share out its optimizer state, with FSDP or without
    stride: int  # between those ranks
    size: int  # of the slice that this rank computes with, padded so that it shards evenly
    trained: int  # the part of `size` that is not frozen
    owned: int  # the part of `trained` that this rank updates
    experts: int  # the part of `size` that is routed experts
    matrices: int = 0  # the part of `owned` that Muon would update


def block_units(setup: Setup, kind: Kind) -> tuple[Unit, ...]:
    """In the order in which they are gathered."""
    layout = setup.layout
    degrees = layout.shard * layout.context * layout.tensor, layout.tensor, layout.expert, layout.expert_tensor
    units = _block_units(setup.model, kind.layer, kind.frozen, setup.slice.fsdp, *degrees)
    sizes = packed_sizes(setup.model, kind.layer, *degrees[1:]).items()
    if not (packed := sum(size for name, size in sizes if name in kind.frozen)):
        return units
    # Counted as the elements that would take as many bytes. No data ranks share them out.
    size = int(packed * BITS[str(tuning_of(setup.model).format)] / 8 / setup.execution.dtype.itemsize)
    return (Unit(1, 1, 1, size, 0, 0, 0), *units)


def spare_slots_bytes(setup: Setup) -> int:
    """For borrowed experts and their gradients, as if neither were packed or frozen. All layers share them.

    Peer dispatch runs them on a second stream, whose scratch memory is its own.
    """
    model, layout, on = setup.model, setup.layout, setup.slice
    if not setup.execution.lends(on.peer) or layout.expert == 1:
        return 0
    matrices, width = 2 if model.activation == "relu2" else 3, model.expert_dim // layout.expert_tensor
    slots = 2 * spare_slots(model.num_experts // layout.expert) * matrices * model.dim * width
    scratch = on.peer * int(KEPT_LOAD * on.pairs) * ((2 * matrices - 1) * width + on.routed_dim)
    return (slots + scratch) * on.itemsize


def unpacked_bytes(setup: Setup) -> int:
    """Of the largest packed weight, as a product unpacks it."""
    if not tuning_of(setup.model).packed:
        return 0
    degrees = setup.layout.tensor, setup.layout.expert, setup.layout.expert_tensor
    layers = {kind.layer for kind in setup.kinds}
    sizes = [size for layer in layers for size in packed_sizes(setup.model, layer, *degrees).values()]
    return max(sizes, default=0) * setup.execution.dtype.itemsize


@functools.lru_cache(2**10)
def packed_sizes(model: ModelConfig, layer: Layer, *degrees: int) -> dict[str, int]:
    """Of the weights that are packed wherever they are frozen."""
    names = {name.split(".", 2)[2] for name in tuning_of(model).packed}
    return {name: math.prod(shape) for name, shape in local_shapes(model, layer, *degrees).items() if name in names}


@functools.lru_cache(2**14)
def _block_units(
    model: ModelConfig, layer: Layer, frozen: frozenset[str], fsdp: bool, replica: int, tensor: int, *experts: int
) -> tuple[Unit, ...]:
    groups: dict[str, Shapes] = {"experts": {}, "shared_experts": {}, "dense": {}}
    strides = {"experts": math.prod(experts), "shared_experts": 1, "dense": tensor}
    for name, shape in local_shapes(model, layer, tensor, *experts).items():
        part = name.split(".")[1]
        if name not in frozen or name not in packed_sizes(model, layer, tensor, *experts):
            groups[part if strides.get(part, tensor) != tensor else "dense"][name] = shape
    return tuple(_unit(shapes, frozen, fsdp, replica, strides[part]) for part, shapes in groups.items() if shapes)


@functools.lru_cache(2**10)
def local_shapes(model: ModelConfig, layer: Layer, tensor: int, expert: int, expert_tensor: int) -> Shapes:
    """A block's parameters as tensor and expert parallelism leave them."""
    index = [*model.layers, model.layer(model.n_layers)].index(layer)
    shapes: Shapes = {}
    for name, param in model_params(model).items():
        if layer_of(name) == index and not param.is_buffer:
            rows, *rest = split_placement(param, expert_tensor if param.per_expert else tensor, 0).local_shape
            shapes[name.split(".", 2)[2]] = (rows // expert if param.per_expert else rows, *rest)
    return shapes


def end_unit(setup: Setup, first: bool, last: bool) -> Unit:
    """What a stage holds outside its blocks: the embedding, the final norm and the output projection."""
    model, layout = setup.model, setup.layout
    table = (-(-model.vocab_size // layout.tensor), model.dim)
    shapes: Shapes = {"embedding.weight": table} if first or (last and model.mtp_layers) else {}
    if first and model.layer_input_dim:
        shapes |= {name: param.shape for name, param in model_params(model).items() if name.startswith("layer_inputs.")}
    if last:
        shapes |= {"norm.weight": (model.dim,), "embedding.weight" if model.tie_embeddings else "output.weight": table}
    replica = layout.shard * layout.context * layout.tensor
    return _unit(shapes, setup.execution.freeze, setup.slice.fsdp, replica, layout.tensor)


def _unit(shapes: Shapes, frozen: Collection[str], fsdp: bool, replica: int, stride: int) -> Unit:
    owners = replica // stride
    ranks = owners if fsdp else 1
    size = trained = owned = experts = matrices = 0
    for name, shape in shapes.items():
        dim = Storage(ranks, 0, None).dim_of(shape)
        padded = math.prod(shape) // max(1, shape[dim]) * (shape[dim] + -shape[dim] % ranks)
        size += padded
        trained += padded * (name not in frozen)
        # Without FSDP nothing is padded, so rows that do not divide are updated by every rank.
        divides = fsdp or (len(shape) > 1 and shape[0] % owners == 0)
        own = padded * (name not in frozen) // (owners if divides else 1)
        owned += own
        matrices += own * suits_muon(name, shape)
        experts += padded * (".experts." in name)
    return Unit(ranks, owners, stride, size, trained, owned, experts, matrices)
