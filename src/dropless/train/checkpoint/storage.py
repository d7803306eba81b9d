"""Storage for torch.distributed.checkpoint with no pickle in it: safetensors files, and a JSON index of their blocks.

torch's own FileSystemReader unpickles `.metadata`, and so runs whatever code that file names.
"""

import json
import math
import struct
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import pydantic
import torch
import torch.distributed.checkpoint as dcp
from pydantic import NonNegativeInt, PositiveInt
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from dropless.models.boxes import Box, box_ranges
from dropless.train.checkpoint.manifest import (
    INDEX,
    IO_THREADS,
    DamagedCheckpoint,
    FileName,
    FileRecord,
    Manifest,
    write_file,
)
from dropless.train.checkpoint.planners import BlockLoadPlanner, run_dcp
from dropless.train.checkpoint.state import Block, Share, State

# A rank's blocks are spread over files of about this size, which threads write and check side by side.
FILE_BYTES = 1 << 30

DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16, "I64": torch.int64}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


@dataclass(frozen=True)
class StoredBlock:
    offsets: tuple[NonNegativeInt, ...]
    sizes: tuple[PositiveInt, ...]
    file: FileName
    start: NonNegativeInt  # of its bytes in the file


@dataclass(frozen=True)
class StoredTensor:
    dtype: Literal["F32", "BF16", "F16", "I64"]
    shape: tuple[NonNegativeInt, ...]
    blocks: list[StoredBlock]


_INDEX_TYPE = pydantic.TypeAdapter(dict[str, StoredTensor])


@dataclass(frozen=True)
class _WrittenFile:
    name: str
    record: FileRecord
    blocks: list[tuple[str, StoredBlock]]


class _Plugin:
    """The steps of torch's protocol in which this storage has nothing to do."""

    def reset(self, checkpoint_id: Any = None) -> None:
        pass

    def prepare_local_plan(self, plan: Any) -> Any:
        return plan

    def prepare_global_plan(self, plans: Any) -> Any:
        return plans

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return False


class BlockWriter(_Plugin, dcp.StorageWriter):
    """Writes this rank's blocks. After the save, rank 0 calls `write_index`."""

    def __init__(self, folder: Path, rank: int) -> None:
        self.folder, self.rank = folder, rank

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        pass

    def write_data(self, plan: dcp.SavePlan, planner: Any) -> Future[list[WriteResult]]:
        files = self._share_out([(item.index, planner.resolve_data(item)) for item in plan.items])
        with ThreadPoolExecutor(IO_THREADS) as pool:
            outcomes = pool.map(self._write_blocks, files, files.values())
        return _done(
            [WriteResult(MetadataIndex(name), 0, outcome) for name, outcome in zip(files, outcomes, strict=True)]
        )

    def finish(self, metadata: dcp.Metadata, results: list[list[WriteResult]]) -> None:
        self._tensors: dict[str, Any] = metadata.state_dict_metadata
        self._outcomes = [result.storage_data for of_rank in results for result in of_rank]

    def write_index(self) -> dict[str, FileRecord]:
        """Raise any rank's OSError, or else return the records of all files so far."""
        index = {
            name: StoredTensor(DTYPE_NAMES[tensor.properties.dtype], tuple(tensor.size), [])  # type: ignore[arg-type]
            for name, tensor in sorted(self._tensors.items())
        }
        for outcome in self._outcomes:
            if isinstance(outcome, OSError):
                raise outcome
            for name, block in outcome.blocks:
                index[name].blocks.append(block)
        records = {outcome.name: outcome.record for outcome in self._outcomes}
        return records | {INDEX: write_file(self.folder / INDEX, [_INDEX_TYPE.dump_json(index)])}

    def _share_out(self, blocks: list[tuple[MetadataIndex, torch.Tensor]]) -> dict[str, list[Any]]:
        files: dict[str, list[Any]] = {}
        bytes_so_far: dict[str, int] = {}
        # Wider types come first, so that every block is aligned.
        for index, block in sorted(blocks, key=lambda pair: -pair[1].element_size()):
            part = index.fqn.partition("/")[0]
            before = bytes_so_far.get(part, 0)
            files.setdefault(f"{part}-{self.rank:05}-{before // FILE_BYTES:03}.safetensors", []).append((index, block))
            bytes_so_far[part] = before + block.nbytes
        return files

    def _write_blocks(self, name: str, blocks: list[tuple[Any, torch.Tensor]]) -> _WrittenFile | OSError:
        entries: dict[str, Any] = {}
        end = 0
        for index, block in blocks:
            entries[f"{index.fqn}@{','.join(map(str, index.offset))}"] = {
                "dtype": DTYPE_NAMES[block.dtype],
                "shape": list(block.shape),
                "data_offsets": [end, end := end + block.nbytes],
            }
        header = json.dumps(entries).encode()
        header += b" " * (-len(header) % 8)

        def pieces() -> Iterator[bytes | memoryview]:
            yield struct.pack("<Q", len(header)) + header
            for _, block in blocks:
                yield _bytes_of(block.cpu().contiguous())

        try:
            record = write_file(self.folder / name, pieces())
        except OSError as error:
            # Returned, not raised: torch sends a raised one with its traceback, which Python 3.13 cannot pickle.
            return error
        starts = [8 + len(header) + entry["data_offsets"][0] for entry in entries.values()]
        stored = [
            (index.fqn, StoredBlock(tuple(index.offset), tuple(block.shape), name, start))
            for (index, block), start in zip(blocks, starts, strict=True)
        ]
        return _WrittenFile(name, record, stored)


class BlockReader(_Plugin, dcp.StorageReader):
    """Reads any part of any tensor of a checkpoint whose files have been verified."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.folder = folder
        try:
            self.tensors = _INDEX_TYPE.validate_json((folder / INDEX).read_bytes())
            for name, tensor in self.tensors.items():
                _check_bounds(name, tensor, manifest)
        except (OSError, ValueError) as error:
            raise DamagedCheckpoint(f"{folder / INDEX} is not valid: {str(error).splitlines()[0]}") from error

    def load(self, state: State) -> None:
        """Fill the blocks in place. Ranks need not call this together."""
        self._wanted = list(state)
        try:
            run_dcp(dcp.load, state, None, storage_reader=self, planner=BlockLoadPlanner())
        except (OSError, ValueError) as error:
            raise DamagedCheckpoint(f"{self.folder} cannot be read: {error}") from error

    def read(self, name: str, box: Box = ()) -> torch.Tensor:
        stored = self.tensors[name]
        spans = box_ranges(stored.shape, box)
        block = torch.empty([len(span) for span in spans], dtype=DTYPES[stored.dtype], device="cpu")
        self.load({name: Share(stored.shape, [Block(tuple(span.start for span in spans), block)])})
        return block

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        return dcp.Metadata({name: _as_metadata(self.tensors[name]) for name in self._wanted})

    def set_up_storage_reader(self, metadata: dcp.Metadata, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        pass

    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> Future[None]:
        for item in plan.items:
            planner.resolve_tensor(item).copy_(self._read_item(item))
        return _done(None)

    def _read_item(self, item: dcp.ReadItem) -> torch.Tensor:
        """Reads the bytes from the first wanted element to the last. A mapped file would stay resident instead."""
        tensor = self.tensors[item.storage_index.fqn]
        assert item.storage_index.index is not None
        block = tensor.blocks[item.storage_index.index]
        strides = [math.prod(block.sizes[dim + 1 :]) for dim in range(len(block.sizes))]
        first = sum(offset * stride for offset, stride in zip(item.storage_offsets, strides, strict=True))
        count = 1 + sum((length - 1) * stride for length, stride in zip(item.lengths, strides, strict=True))
        span = torch.empty(count, dtype=DTYPES[tensor.dtype], device="cpu")
        with (self.folder / block.file).open("rb") as file:
            file.seek(block.start + first * span.element_size())
            if file.readinto(_bytes_of(span)) != span.nbytes:
                raise ValueError(f"{block.file} is cut short")
        return span.as_strided(item.lengths, strides)


def _check_bounds(name: str, tensor: StoredTensor, manifest: Manifest) -> None:
    for block in tensor.blocks:
        record = manifest.files.get(block.file)
        end = block.start + math.prod(block.sizes) * DTYPES[tensor.dtype].itemsize
        if record is None or end > record.size:
            raise ValueError(f"a block of {name} lies outside the checkpoint's files")
        if any(at + size > whole for at, size, whole in zip(block.offsets, block.sizes, tensor.shape, strict=True)):
            raise ValueError(f"a block of {name} lies outside the tensor")
    if sum(math.prod(block.sizes) for block in tensor.blocks) != math.prod(tensor.shape):
        raise ValueError(f"the blocks of {name} do not cover it")


def _as_metadata(tensor: StoredTensor) -> dcp.TensorStorageMetadata:
    chunks = [ChunkStorageMetadata(torch.Size(block.offsets), torch.Size(block.sizes)) for block in tensor.blocks]
    return dcp.TensorStorageMetadata(TensorProperties(DTYPES[tensor.dtype]), torch.Size(tensor.shape), chunks)


def _bytes_of(tensor: torch.Tensor) -> memoryview:
    # as_strided, since a contiguous tensor of one element may have any stride, and then has no view as bytes.
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy().data


def _done(result: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(result)
    return future
