"""Find a model's folder, on disk or on the hub, and read its JSON files."""

import json
import re
from pathlib import Path
from typing import Any

from dropless.messages import DroplessError

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
GENERATION = "generation_config.json"
# What travels with the weights from one folder to the next.
COMPANIONS = (
    "tokenizer.json", "tokenizer_config.json", "tokenizer.model", "special_tokens_map.json", "added_tokens.json",
    "vocab.json", "merges.txt", "chat_template.jinja", "chat_template.json", GENERATION,
)  # fmt: skip

MAX_CONFIG_BYTES = 2**22
MAX_INDEX_BYTES = 2**27


def find_folder(source: str | Path, *, weights: bool = True) -> Path:
    """`source` itself if it is a folder, or else the downloaded copy of the hub model of that name."""
    path = Path(source).expanduser()
    if path.is_file():
        raise DroplessError(f"{path} is a file; give the folder that holds {CONFIG} and the weights")
    if not path.is_dir():
        if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", str(source)) or (len(path.parts) > 1 and path.parent.is_dir()):
            raise DroplessError(f"{source} does not exist; give a Hugging Face folder, or a hub name like owner/model")
        path = _download(str(source), [CONFIG, INDEX, "model*.safetensors", *COMPANIONS] if weights else [CONFIG])
    if not (path / CONFIG).is_file():
        raise DroplessError(f"{source} has no {CONFIG}, so it is not a Hugging Face model")
    return path


def _download(name: str, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=patterns))
    except Exception as error:  # the hub's client has no common base for its errors
        cause = str(error).strip().partition("\n")[0]
        raise DroplessError(f"{name} is not a folder here, and the hub did not give it: {cause}") from error


def read_json(path: Path, max_bytes: int = MAX_CONFIG_BYTES) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            raw = file.read(max_bytes + 1)
        if len(raw) > max_bytes:
            raise ValueError(f"it is larger than the limit of {max_bytes // 2**20} MiB")
        content = json.loads(raw)  # given bytes, json sees through byte-order marks and UTF-16
    except RecursionError:
        raise DroplessError(f"cannot read {path}: it is nested too deeply") from None
    except (OSError, ValueError) as error:
        raise DroplessError(f"cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise DroplessError(f"cannot read {path}: it holds a {type(content).__name__}, not a JSON object")
    return content


def end_tokens(folder: Path) -> list[int]:
    """The tokens at which the folder's generation settings, if it has any, say to stop."""
    ends = read_json(folder / GENERATION).get("eos_token_id") if (folder / GENERATION).is_file() else None
    return [token for token in (ends if isinstance(ends, list) else [ends]) if isinstance(token, int)]
