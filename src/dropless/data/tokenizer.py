"""Tokenizers: a Hugging Face `tokenizer.json`, or bytes."""

import array
import hashlib
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from dropless.data.pieces import Piece
from dropless.messages import DroplessError, notice

FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")
USUAL_ENDS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>")
TORCHTITAN_TEST_TOKENIZER = ("tests", "assets", "tokenizer")


class Tokenizer:
    def __init__(self, name: str, files: dict[str, str]) -> None:
        """`files` maps those of FILES that exist to their text."""
        self.name, self._files = name, files
        try:
            self._backend = tokenizers.Tokenizer.from_str(files["tokenizer.json"])
        except Exception as error:  # The library raises nothing narrower.
            raise DroplessError(f"tokenizer.json of {name} is not a tokenizer: {error}") from error
        self._backend.no_truncation()
        self._backend.no_padding()
        config = self._json("special_tokens_map.json") | {
            key: value for key, value in self._json("tokenizer_config.json").items() if value is not None
        }
        named = {key: value.get("content") if isinstance(value, dict) else value for key, value in config.items()}
        self.special_tokens = {k: v for k, v in named.items() if k.endswith("_token") and isinstance(v, str)}
        self.added_tokens = [token.content for token in self._backend.get_added_tokens_decoder().values()]
        self.vocab_size = max(self._backend.get_vocab().values(), default=0) + 1
        self.bos_id = self._first_id(self.special_tokens.get("bos_token"))
        self.eos_id = self._first_id(self.special_tokens.get("eos_token"), *USUAL_ENDS)
        self.chat_template = files.get("chat_template.jinja") or _default_template(config.get("chat_template"))
        # From the files' values, so that it outlives their being saved again, or read by another version.
        values = [self._json("tokenizer.json"), self.special_tokens, self.chat_template]
        self.fingerprint = hashlib.sha256(json.dumps(values).encode()).hexdigest()[:24]

    def encode(self, text: str) -> list[int]:
        """A prompt's tokens, as transformers gives them."""
        return self._backend.encode(text).ids

    def decode(self, ids: Iterable[int]) -> str:
        return self._backend.decode([int(token) for token in ids])

    def save(self, folder: str | Path) -> None:
        """Write the files that transformers and `load_tokenizer` read."""
        Path(folder).mkdir(parents=True, exist_ok=True)
        for name, text in self._files.items():
            Path(folder, name).write_text(text, encoding="utf-8")

    def encode_pieces(self, pieces: Sequence[Piece]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """All the pieces' tokens, how many each piece has, and whether each token is predicted."""
        if any(piece.trained is not None for piece in pieces):
            encodings = self._backend.encode_batch(self._texts(pieces), add_special_tokens=False)
        else:
            encodings = self._backend.encode_batch_fast(self._texts(pieces), add_special_tokens=False)
        opening = [] if self.bos_id in (None, self.eos_id) else [self.bos_id]
        closing = [] if self.eos_id is None else [self.eos_id]
        if not closing:
            notice(f"The tokenizer of {self.name} names no eos_token, so no token separates the documents.")
        ids, ends, prompts = array.array("I"), [0], []  # An array takes a list several times as fast as numpy does.
        for piece, encoding in zip(pieces, encodings, strict=True):
            if piece.trained is None:
                ids.fromlist(opening * piece.first)
                ids.fromlist(encoding.ids)
                ids.fromlist(closing * piece.last)
            else:  # The chat template has written the special tokens.
                ids.fromlist(encoding.ids)
                prompts.append(ends[-1] + _outside(encoding.offsets, piece.trained))
            ends.append(len(ids))
        trained = np.ones(len(ids), bool)
        for places in prompts:
            trained[places] = False
        return np.asarray(ids), np.diff(ends), trained

    def _texts(self, pieces: Sequence[Piece]) -> list[str]:
        """Some SentencePiece tokenizers put a space before any text; a piece cut before a space must not get two."""
        whole, head, tail = (self._backend.encode(text, add_special_tokens=False).ids for text in ("a b", "a", "b"))
        if whole != head + tail:
            return [piece.text for piece in pieces]
        return [piece.text if piece.first else piece.text.removeprefix(" ") for piece in pieces]

    def _json(self, name: str) -> dict[str, Any]:
        try:
            value = json.loads(self._files.get(name, "{}"))
        except (ValueError, RecursionError) as error:
            raise DroplessError(f"{name} of {self.name} is not valid JSON: {error}") from error
        if not isinstance(value, dict):
            raise DroplessError(f"{name} of {self.name} must hold a JSON object.")
        return value

    def _first_id(self, *tokens: str | None) -> int | None:
        ids = (self._backend.token_to_id(token) for token in tokens if token)
        return next((found for found in ids if found is not None), None)


class ByteTokenizer(Tokenizer):
    """A token is a byte of UTF-8, and a zero byte ends a document."""

    def __init__(self) -> None:
        vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)}
        backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
        backend.decoder = tokenizers.decoders.ByteFallback()
        config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<0x00>", "dropless_bytes": True}
        super().__init__("bytes", {"tokenizer.json": backend.to_str(), "tokenizer_config.json": json.dumps(config)})
        self.fingerprint = "bytes"

    def encode(self, text: str) -> list[int]:
        return list(text.encode(errors="replace"))

    def decode(self, ids: Iterable[int]) -> str:
        return bytes(int(token) for token in ids if 0 < token < 256).decode(errors="replace")

    def encode_pieces(self, pieces: Sequence[Piece]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        rows = [piece.text.encode() + b"\0" * piece.last for piece in pieces]
        ids = np.frombuffer(b"".join(rows), np.uint8)
        return ids, np.array([len(row) for row in rows]), np.ones(len(ids), bool)


def load_tokenizer(name: str | Path | None, *, optional: bool = False) -> Tokenizer:
    """The tokenizer of a folder or hub model; bytes if there is no name, or if it is `optional` and not there."""
    if not name:
        return ByteTokenizer()
    path = Path(name).expanduser()
    if path.parts[-3:] == TORCHTITAN_TEST_TOKENIZER and not path.exists():
        notice(f"torchtitan's test tokenizer is not at {name}, so bytes stand in for it.")
        return ByteTokenizer()
    paths = _local_files(path) if path.exists() else _hub_files(str(name))
    if "tokenizer.json" not in paths:
        unconverted = any((path / other).exists() for other in ("tokenizer.model", "vocab.json", "vocab.txt"))
        if optional and not unconverted:
            return ByteTokenizer()
        raise DroplessError(
            f"{name} holds no tokenizer.json. Point model.hf_assets_path at a folder or hub model that does; "
            "transformers writes one with AutoTokenizer.from_pretrained(name).save_pretrained(folder)."
        )
    tokenizer = Tokenizer(str(name), {file: _read(found) for file, found in paths.items()})
    return ByteTokenizer() if tokenizer._json("tokenizer_config.json").get("dropless_bytes") else tokenizer


def _read(path: Path) -> str:
    try:
        raw = path.read_bytes()
        return raw.decode(json.detect_encoding(raw)).replace("\r\n", "\n")
    except (OSError, UnicodeError) as error:
        raise DroplessError(f"Cannot read {path}: {error}") from error


def _local_files(path: Path) -> dict[str, Path]:
    if path.is_file() and path.suffix.lower() == ".json":
        return _local_files(path.parent) | {"tokenizer.json": path}
    # Meta's downloads keep original/tokenizer.model one folder below the tokenizer.json.
    folders = [path] if path.is_dir() else [path.parent, path.parent.parent]
    folder = next((folder for folder in folders if (folder / "tokenizer.json").is_file()), folders[0])
    return {file: folder / file for file in FILES if (folder / file).is_file()}


def _hub_files(name: str) -> dict[str, Path]:
    missing = f"The tokenizer {name!r} (model.hf_assets_path) is not a folder here"
    if name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise DroplessError(f"{missing}. Give a folder with a tokenizer.json, or a hub name like Qwen/Qwen3-0.6B.")
    from huggingface_hub import snapshot_download

    try:
        return _local_files(Path(snapshot_download(name, allow_patterns=list(FILES))))
    except Exception as error:  # The hub's client and the HTTP library under it share no base class.
        cause = str(error).strip().partition("\n")[0]
        raise DroplessError(f"{missing}, and the Hugging Face hub did not give it: {cause}") from error


def _default_template(templates: Any) -> str | None:
    if isinstance(templates, list):
        named = (entry for entry in templates if isinstance(entry, dict) and entry.get("name") == "default")
        templates = next(named, {}).get("template")
    return templates if isinstance(templates, str) else None


def _outside(offsets: list[tuple[int, int]], spans: list[tuple[int, int]]) -> np.ndarray:
    """The places of the tokens that have no character in any of the spans."""
    first, end = np.array(offsets, np.int64).reshape(-1, 2).T
    inside = np.zeros(len(first), bool)
    for a, b in spans:
        inside |= (np.maximum(end, first + 1) > a) & (first < b)  # A token of spaces may be trimmed to no width.
    return np.flatnonzero(~inside)
