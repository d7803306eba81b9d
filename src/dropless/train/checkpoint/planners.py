"""Tell torch.distributed.checkpoint which blocks a rank holds. It checks the tiling and works out the resharding."""

import io
import math
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from dropless.train.checkpoint.state import Block, State


class BlockSavePlanner(dcp.DefaultSavePlanner):
    def __init__(self) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)

    def create_local_plan(self) -> dcp.SavePlan:
        items, self._values = [], {}
        for name, share in self.state_dict.items():
            for block in share.blocks:
                index = MetadataIndex(name, block.offsets)
                layout = TensorWriteData(_chunk(block), TensorProperties(block.values.dtype), torch.Size(share.shape))
                items.append(dcp.WriteItem(index, WriteItemType.SHARD, tensor_data=layout))
                self._values[index] = block.values
        return dcp.SavePlan(items)

    def resolve_data(self, write_item: dcp.WriteItem) -> torch.Tensor:
        return self._values[write_item.index]


class BlockLoadPlanner(dcp.DefaultLoadPlanner):
    def set_up_planner(self, state_dict: dict[str, Any], metadata: Any = None, is_coordinator: bool = False) -> None:
        self.state_dict, self.stored = state_dict, metadata.state_dict_metadata

    def create_local_plan(self) -> dcp.LoadPlan:
        reads = []
        for name, share in self.state_dict.items():
            chunks = [_chunk(block) for block in share.blocks]
            items = create_read_items_for_chunk_list(name, self.stored[name], chunks)
            if sum(math.prod(item.lengths) for item in items) != sum(math.prod(chunk.sizes) for chunk in chunks):
                raise ValueError(f"the stored blocks of {name} do not cover it")
            reads += items
        return dcp.LoadPlan(reads)

    def lookup_tensor(self, index: MetadataIndex) -> torch.Tensor:
        return self.state_dict[index.fqn].blocks[index.index].values

    def load_bytes(self, read_item: dcp.ReadItem, value: io.BytesIO) -> None:
        raise TypeError("A checkpoint holds only tensors: other entries would be unpickled.")


def run_dcp(operation: Callable[..., Any], state: State, group: dist.ProcessGroup | None, **plugins: Any) -> None:
    """Call `dcp.save` or `dcp.load` over the group, or with none on this rank alone."""
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    try:
        operation(state, process_group=group, no_dist=group is None, **plugins)
    except dcp.CheckpointException as failure:
        # It is no Exception, and its message is every rank's traceback.
        raise next(iter(failure.failures.values()))[0] from None


def _chunk(block: Block) -> ChunkStorageMetadata:
    return ChunkStorageMetadata(torch.Size(block.offsets), block.values.shape)
