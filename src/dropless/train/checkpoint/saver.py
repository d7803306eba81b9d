"""Write one checkpoint after another, from a copy in host memory while training goes on."""

import dataclasses
import shutil
import threading
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from dropless.messages import DroplessError, notice
from dropless.train.agreement import new_host_group, on_first_rank, rank
from dropless.train.checkpoint.folder import prune, publish, unfinished_folder
from dropless.train.checkpoint.manifest import TOKENIZER, FileRecord, Manifest, write_file, write_manifest
from dropless.train.checkpoint.planners import BlockSavePlanner, run_dcp
from dropless.train.checkpoint.state import State
from dropless.train.checkpoint.storage import BlockWriter


class Saver:
    """All ranks make the same calls. `last_step` is that of the checkpoint which the run resumed from, or -1."""

    def __init__(self, root: Path, keep: int, last_step: int, save_tokenizer: Callable[[Path], object] | None) -> None:
        self.root, self.keep, self.last_step = root, keep, last_step
        self._save_tokenizer = save_tokenizer
        # The writing thread uses the group, and the main thread only while there is no such thread.
        self._group = new_host_group()
        self._host_copy: State | None = None
        self._thread: threading.Thread | None = None
        self._failure: BaseException | None = None

    def save(self, state: State, manifest: Manifest, background: bool) -> None:
        """Once this returns the state may change. In the background, it must have the same tensors each time."""
        if background and self._thread is not None and self._thread.is_alive():
            notice("Training waits for the previous checkpoint to reach the disk. Raise checkpoint.interval.")
        self.wait()
        own = {name: share.without_replicas() for name, share in state.items()}
        copy = self._copy_to_host(own) if background else None
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        previous_step, self.last_step = self.last_step, manifest.progress.step
        if copy is None:
            self._write(own, manifest, previous_step)
        else:
            self._thread = threading.Thread(target=self._try_write, args=(copy, manifest, previous_step), daemon=True)
            self._thread.start()

    def raise_failure(self) -> None:
        failure, self._failure = self._failure, None
        if failure is not None:
            raise failure

    def wait(self) -> None:
        if self._thread is not None:
            self._thread.join()
            self._thread = None
        self.raise_failure()

    def close(self) -> None:
        try:
            self.wait()
        finally:
            self._host_copy = None
            if self._group is not None and self._thread is None:
                dist.destroy_process_group(self._group)
                self._group = None

    def _copy_to_host(self, state: State) -> State | None:
        """Pinning memory is slow and copying into it is fast, so the buffers are kept from save to save."""
        if self._host_copy is None:
            try:
                self._host_copy = {name: share.map(_host_buffer) for name, share in state.items()}
            except RuntimeError:
                notice("There is too little host memory for a copy of the state, so training waits for each save.")
                return None
        for name, share in state.items():
            for block, buffer in zip(share.blocks, self._host_copy[name].blocks, strict=True):
                buffer.values.copy_(block.values, non_blocking=True)
        return self._host_copy

    def _try_write(self, state: State, manifest: Manifest, previous_step: int) -> None:
        try:
            self._write(state, manifest, previous_step)
        except BaseException as failure:
            self._failure = failure

    def _write(self, state: State, manifest: Manifest, previous_step: int) -> None:
        step = manifest.progress.step
        folder = unfinished_folder(self.root, step)
        writer = BlockWriter(folder, rank())

        def finish() -> None:
            files = writer.write_index() | self._write_tokenizer(folder)
            write_manifest(folder, dataclasses.replace(manifest, files=files))
            publish(self.root, step, previous_step)
            prune(self.root, self.keep)

        def on_disk(work: Callable[[], None]) -> None:
            try:
                work()
            except OSError as error:
                shutil.rmtree(folder, ignore_errors=True)
                raise DroplessError(
                    f"Step {step} could not be saved in {self.root}: {error.strerror}. Earlier checkpoints are intact. "
                    "Make room there or mend the folder, and the same command resumes from the latest."
                ) from error

        on_first_rank(lambda: on_disk(folder.mkdir), self._group)
        run_dcp(dcp.save, state, self._group, storage_writer=writer, planner=BlockSavePlanner())
        on_first_rank(lambda: on_disk(finish), self._group)

    def _write_tokenizer(self, folder: Path) -> dict[str, FileRecord]:
        if self._save_tokenizer is None:
            return {}
        (folder / TOKENIZER).mkdir()
        self._save_tokenizer(folder / TOKENIZER)
        paths = sorted(path for path in (folder / TOKENIZER).iterdir() if path.is_file())
        return {f"{TOKENIZER}/{path.name}": write_file(path, [path.read_bytes()]) for path in paths}  # now to the disk


def _host_buffer(block: torch.Tensor) -> torch.Tensor:
    return torch.empty(block.shape, dtype=block.dtype, device="cpu", pin_memory=block.is_cuda)
