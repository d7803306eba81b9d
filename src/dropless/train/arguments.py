"""Read a command line and its TOML file into one flat dictionary of raw values, keyed `section.key`."""

import codecs
import os
import re
import tomllib
import typing
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from dropless.messages import DroplessError
from dropless.train.config import FORMAT_VERSION, SETTINGS
from dropless.train.presets import PRESETS

MAX_FILE_BYTES = 2**20
MAX_NESTING = 16

SHORT_FLAGS = {
    "tp": "parallelism.tensor_parallel_degree",
    "cp": "parallelism.context_parallel_degree",
    "ep": "parallelism.expert_parallel_degree",
    "etp": "parallelism.expert_tensor_parallel_degree",
    "pp": "parallelism.pipeline_parallel_degree",
}

_BOOLEAN_WORDS = {"true", "false", "yes", "no", "on", "off", "1", "0"}
_STRING_OR_COMMENT = re.compile(r""""(?:[^"\\\n]|\\.)*+"?|'[^'\n]*+'?|#.*""")
_DEEP_KEY = re.compile(rf"(?:\.[ \t]*+[\w-]++[ \t]*+){{{MAX_NESTING}}}")
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")


def read_arguments(arguments: Sequence[str]) -> dict[str, Any]:
    """The file's keys, then the flags', so that later keys win. A preset's name comes under the key `preset`.

    A flag's value is a string, a list of strings where it has several, or True where it has none.
    """
    words, flags = _split(arguments)
    if "job.config_file" in flags:
        file = flags.pop("job.config_file")
        if not isinstance(file, str):
            raise DroplessError("--job.config_file takes the path of one TOML file.")
        words.append(file)
    else:
        file = next((word for word in words if word.lower().endswith(".toml") or "/" in word), None)
    if len(words) > 1:
        raise DroplessError(
            f"Give one preset or one TOML file, not {' and '.join(map(repr, words))}. "
            'Settings are written --section.key VALUE, and a file can start from a preset with preset = "NAME".'
        )
    base = read_toml(Path(file)) if file is not None else {"preset": words[0]} if words else {}
    return {key: value for key, value in base.items() if key not in flags} | flags


def flag_keys(arguments: Sequence[str]) -> list[str]:
    """The keys that are given as flags, rather than by a preset or a file."""
    return list(_split(arguments)[1])


def read_toml(path: Path) -> dict[str, Any]:
    """The keys of a TOML file, flattened, whichever way an editor saved it."""
    try:
        with path.expanduser().open("rb") as file:
            raw = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise DroplessError(f"Cannot read the config file {path}: {error.strerror}.") from None
    if len(raw) > MAX_FILE_BYTES:
        raise DroplessError(f"{path} is larger than a config file may be ({MAX_FILE_BYTES // 2**20} MiB).")

    table = _parse(_decode(raw, path), path)
    version = table.pop("format_version", FORMAT_VERSION)
    if not isinstance(version, int) or version > FORMAT_VERSION:
        raise DroplessError(
            f"{path} has format_version = {version!r}, and this dropless reads up to {FORMAT_VERSION}. "
            "Upgrade dropless."
        )
    values: dict[str, Any] = {}
    for key, value in _leaves(table, "", path):
        if key in values:
            raise DroplessError(f"{path} sets {key} twice, in different spellings. Keep one.")
        values[key] = value
    if not values:
        raise DroplessError(f"{path} holds no settings.")
    return values


def _split(arguments: Sequence[str]) -> tuple[list[str], dict[str, Any]]:
    """The words that belong to no flag, and the flags."""
    words: list[str] = []
    flags: dict[str, Any] = {}
    rest = list(reversed(arguments))
    while rest:
        word = rest.pop()
        if not word.startswith("--"):
            # An unquoted glob, which the shell has turned into several files.
            if (data := next(reversed(flags), "")).endswith(("dataset", "dataset_path")) and _is_data_file(word):
                raise DroplessError(
                    f"--{data} takes one value, but {word} follows it. Put a glob in quotes, as in 'corpus/*.txt', "
                    "or join several names with commas."
                )
            words.append(word)
            continue
        name, equals, attached = word[2:].partition("=")
        key = _canonical(name)
        values = [attached] if equals else []
        while not equals and rest and not rest[-1].startswith("--") and _takes(key, len(values), rest[-1]):
            values.append(rest.pop())
        flags.pop(key, None)
        flags[key] = True if not values else values[0] if len(values) == 1 else values
    return words, flags


def _takes(key: str, taken: int, word: str) -> bool:
    """Whether `word` is one more value of a flag, rather than the preset or file coming after it."""
    kind = SETTINGS[key].type if key in SETTINGS else None  # None: a model's size, or another trainer's spelling
    if kind in (bool, bool | None):
        return taken == 0 and word.lower() in _BOOLEAN_WORDS
    several = kind is None or typing.get_origin(kind) is tuple
    return taken == 0 or (several and word not in PRESETS and not word.lower().endswith(".toml"))


def _is_data_file(word: str) -> bool:
    return Path(word).suffix.lower() not in ("", ".toml") and os.path.isfile(word)


def _canonical(name: str) -> str:
    key = name.strip().lower().replace("-", "_")
    return SHORT_FLAGS.get(key, key)


def _decode(raw: bytes, path: Path) -> str:
    if raw.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encoding = "utf-32"
    elif raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif b"\0" in raw[:2]:  # TOML starts with an ASCII character and holds no NUL
        encoding = "utf-16-be" if raw[0] == 0 else "utf-16-le"
    else:
        encoding = "utf-8-sig"
    try:
        text = raw.decode(encoding, "surrogateescape")
    except UnicodeDecodeError:
        raise DroplessError(f"{path} is not a text file. Save it as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _parse(text: str, path: Path) -> dict[str, Any]:
    if '"""' not in text and "'''" not in text:  # a web page gives no-break spaces; those in strings are meant
        text = re.sub(f"({_STRING_OR_COMMENT.pattern})|\xa0", lambda part: part[1] or " ", text)
    lines = text.split("\n")
    for number, line in enumerate(lines, 1):
        # A legacy encoding is harmless in a comment. Elsewhere we would have to guess at a name.
        if _UNDECODED_BYTE.search(_STRING_OR_COMMENT.sub(lambda part: "" if part[0][0] == "#" else part[0], line)):
            raise DroplessError(f"{path}, line {number}: the text is not UTF-8. Save the file as UTF-8.")
        if _DEEP_KEY.search(_STRING_OR_COMMENT.sub("x", line)):  # tomllib is quadratic in a key's depth
            raise _too_deep(path)
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise _too_deep(path) from None
    except ValueError as error:
        place = re.search(r"at line (\d+)", str(error))
        line = lines[int(place[1]) - 1] if place else text.rstrip().rpartition("\n")[2]
        hint = " Write a path with / or inside 'single quotes'." if "\\" in line else ""
        raise DroplessError(f"{path} is not valid TOML: {error}, in {line.strip()[:120]!r}.{hint}") from None


def _leaves(table: Mapping[str, Any], prefix: str, path: Path) -> Iterator[tuple[str, Any]]:
    for name, value in table.items():
        if prefix.count(".") + _depth(value) >= MAX_NESTING:
            raise _too_deep(path)
        if isinstance(value, dict):
            yield from _leaves(value, f"{prefix}{name}.", path)
        else:
            yield _canonical(prefix + name), value


def _depth(value: Any) -> int:
    """How deep lists nest in `value`, counted no further than the limit."""
    depth, level = 0, [value]
    while depth < MAX_NESTING and (lists := [item for item in level if isinstance(item, list)]):
        depth, level = depth + 1, [item for items in lists for item in items]
    return depth


def _too_deep(path: Path) -> DroplessError:
    return DroplessError(f"{path} nests deeper than a config file may ({MAX_NESTING} levels).")
