"""Decide which part of each parameter a rank holds, and who else holds it."""

from typing import NamedTuple

from torch import nn

from dropless.models.config import ModelConfig
from dropless.parallel.layout import Layout
from dropless.parallel.mesh import Mesh, Storage
from dropless.parallel.shards import Piece, Placement, even_run
from dropless.parallel.tensor import first_repeated_row, gate_and_up, tensor_placement


class Home(NamedTuple):
    computed: Placement  # what this rank multiplies by
    storage: Storage  # how FSDP cuts that
    pieces: tuple[Piece, ...]  # what is left on this rank
    layer: int | None
    # Three reasons why a gradient here is only a term of the whole:
    whole_on_tensor_ranks: bool
    first_repeated_row: int | None
    on_both_pipeline_ends: bool


def home_of(name: str, shape: tuple[int, ...], config: ModelConfig, layout: Layout, mesh: Mesh) -> Home:
    computed, storage, whole_on_tensor_ranks = Placement.whole(shape), mesh.dense_storage, False
    if ".experts." in name:
        storage = mesh.expert_storage
        holder, part = divmod(mesh.expert.rank, layout.expert_tensor)
        computed = computed.select(0, [even_run(config.num_experts, layout.expert, holder)])
        if name.endswith("down"):
            computed = computed.select(2, [even_run(config.expert_dim, layout.expert_tensor, part)])
        elif layout.expert_tensor > 1:
            computed = computed.select(1, gate_and_up(config.expert_dim, layout.expert_tensor, part))
    elif ".shared_experts." in name:  # They run whole on each rank's own tokens, so tensor ranks are data ranks here.
        storage = mesh.shared_expert_storage
    elif split := tensor_placement(config, name, shape, mesh.tensor):
        computed = split
    else:
        whole_on_tensor_ranks = layout.tensor > 1
    tied = name == "embedding.weight" and config.tie_embeddings and layout.pipeline > 1
    is_copy = mesh.replicate.rank or (whole_on_tensor_ranks and mesh.tensor.rank) or (tied and mesh.pipeline.rank)
    stored = computed.chunk(storage.dim_of(computed.local_shape), storage.size, storage.rank)
    return Home(
        computed,
        storage,
        stored.pieces(primary=not is_copy),
        int(name.split(".")[1]) if name.startswith("layers.") else None,
        whole_on_tensor_ranks,
        first_repeated_row(config, name, layout.tensor),
        tied,
    )


def replace_parameter(model: nn.Module, name: str, parameter: nn.Parameter) -> None:
    owner, _, attribute = name.rpartition(".")
    module = model.get_submodule(owner)
    setattr(module, attribute, parameter)
    if isinstance(module, nn.Linear):
        module.out_features, module.in_features = parameter.shape
