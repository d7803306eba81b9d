"""A checkpoint's description of itself, and the checks that its files are as they were written."""

import contextlib
import dataclasses
import functools
import json
import os
import zlib
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import pydantic

from dropless.messages import DroplessError
from dropless.train.checkpoint.state import OPTIMIZER, Progress

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
INDEX = "index.json"
TOKENIZER = "tokenizer"

MAX_MANIFEST_BYTES = 64 << 20
READ_BYTES = 8 << 20
IO_THREADS = 4

# No part starts with a dot, so a name cannot lead out of the checkpoint.
FileName = Annotated[str, pydantic.StringConstraints(pattern=r"^\w[\w.-]*(/\w[\w.-]*)*$")]


class DamagedCheckpoint(DroplessError):
    """A file of a checkpoint is missing, cut short or altered."""


class Pruned(DroplessError):
    """The whole checkpoint has gone while it was being read, so there may be a newer one."""


@dataclass(frozen=True, order=True)
class FileRecord:
    size: int
    crc32: int


@dataclass(frozen=True)
class Health:
    """What the run knew of these weights' quality."""

    good: bool = True  # Their loss was not far above the lowest.
    val_loss: float | None = None
    first_loss: float | None = None  # of the run
    lowest_loss: float | None = None  # of its first step and its saved ones
    worse: bool = False  # Their loss was far above the first, so a run that ends with them has failed.


@dataclass(frozen=True)
class Base:
    """Where the frozen weights come from that a checkpoint omits: a pretrained model, or else a seed."""

    name: str | None = None  # on the hub, or its folder
    folder: str = ""
    files: list[FileRecord] = field(default_factory=list)  # of its weights, sorted
    seed: int = 0

    def is_same(self, other: "Base") -> bool:
        return (self.files, self.seed) == (other.files, other.seed)


@dataclass(frozen=True)
class Manifest:
    model: dict[str, Any]  # the fields of ModelConfig
    data: dict[str, Any]  # what decides the samples and their order, by the setting that changes it
    global_batch_size: int
    progress: Progress = field(default_factory=Progress)
    files: dict[FileName, FileRecord] = field(default_factory=dict)
    steps: int = 0  # that the run was to take
    health: Health = Health()
    applied: list[str] = field(default_factory=list)  # one-off settings that this state has behind it
    edited: bool = False  # by `Trainer(model=...)`, of which a checkpoint holds only the tensors
    own_objective: bool = False  # from `Trainer(objective=...)`
    val_data: str = ""  # tells one validation set from another
    only_as_best: bool = False  # Its weights were saved for their validation loss, not to resume from.
    base: Base | None = None
    reference: str = ""  # a digest of the weights that score DPO's pairs

    @property
    def whole(self) -> bool:
        """Whether a run can go on from it."""
        return bool(self.files_of(OPTIMIZER))

    def files_of(self, part: str) -> list[str]:
        return [name for name in self.files if name.startswith(part.rstrip("/"))]

    def needed_files(self, weights_only: bool) -> list[str]:
        unread = set(self.files_of(OPTIMIZER)) if weights_only else set()
        return sorted((self.files.keys() | {INDEX}) - unread)


_MANIFEST_TYPE = pydantic.TypeAdapter(Manifest)


def write_file(path: Path, pieces: Iterable[bytes | memoryview]) -> FileRecord:
    """Write the pieces through to the disk."""
    size = checksum = 0
    with path.open("wb") as file:
        for piece in pieces:
            size += file.write(piece)
            checksum = zlib.crc32(piece, checksum)
        file.flush()
        os.fsync(file.fileno())
    return FileRecord(size, checksum)


def write_manifest(folder: Path, manifest: Manifest) -> None:
    # Through JSON first, so that the checksum is that of the values as they are read back.
    fields = json.loads(json.dumps({"format": FORMAT_VERSION, **dataclasses.asdict(manifest)}))
    write_file(folder / MANIFEST, [json.dumps(fields | {"crc32": _checksum(fields)}, indent=1).encode()])


def read_manifest(folder: Path) -> Manifest:
    with reading(folder, MANIFEST) as path:
        if path.stat().st_size > MAX_MANIFEST_BYTES:
            raise DamagedCheckpoint(f"{path} is larger than the limit of {MAX_MANIFEST_BYTES >> 20} MiB")
        text = path.read_bytes()
    try:
        fields = json.loads(text)
        version = fields["format"]
        newer = version > FORMAT_VERSION
        if not newer and fields.pop("crc32") == _checksum(fields):
            return _MANIFEST_TYPE.validate_python(fields)
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise DamagedCheckpoint(f"{path} is cut short or altered") from error
    if newer:
        raise DroplessError(
            f"{folder} is in checkpoint format {version}, and this dropless reads formats up to {FORMAT_VERSION}. "
            "Upgrade dropless."
        )
    raise DamagedCheckpoint(f"{path} is altered: its checksum does not match")


def verify_files(folder: Path, manifest: Manifest, names: list[str]) -> None:
    """Raise DamagedCheckpoint unless each of these files has the recorded size and checksum."""
    for name in names:
        if (record := manifest.files.get(name)) is None:
            raise DamagedCheckpoint(f"{folder / name} is not in the manifest")
        with reading(folder, name) as path:
            if (size := path.stat().st_size) != record.size:
                fault = "cut short" if size < record.size else "altered"
                raise DamagedCheckpoint(f"{path} is {fault}: it has {size:,} bytes, not {record.size:,}")
    with ThreadPoolExecutor(IO_THREADS) as pool:
        for name, found in zip(names, pool.map(functools.partial(measure_file, folder), names), strict=True):
            if found != manifest.files[name]:
                raise DamagedCheckpoint(f"{folder / name} is altered: its checksum does not match")


def measure_file(folder: Path, name: str) -> FileRecord:
    size = checksum = 0
    with reading(folder, name) as path, path.open("rb") as file:
        while piece := file.read(READ_BYTES):
            size += len(piece)
            checksum = zlib.crc32(piece, checksum)
    return FileRecord(size, checksum)


@contextlib.contextmanager
def reading(folder: Path, name: str, is_open: bool = False) -> Iterator[Path]:
    """Say what it means that a file of a checkpoint cannot be read. One that `is_open` need no longer be there."""
    path = folder / name
    try:
        if not (is_open or path.is_file()):
            raise FileNotFoundError
        yield path
    except PermissionError as error:
        # A wrong owner is mended in a moment; falling back would redo the training since an older checkpoint.
        raise DroplessError(f"{path} cannot be read: {error.strerror}") from error
    except OSError as error:
        if not os.path.exists(folder):
            advice = "If its run is still saving, try again, or raise that run's checkpoint.keep_latest_k."
            raise Pruned(f"{folder} was deleted while it was being read. {advice}") from error
        fault = "is missing" if isinstance(error, FileNotFoundError) else f"cannot be read: {error.strerror}"
        raise DamagedCheckpoint(f"{path} {fault}") from error


def _checksum(fields: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(fields, sort_keys=True).encode())
