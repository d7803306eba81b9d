"""torchtitan's TOML files and command lines, as dropless settings. Keys that are already ours pass untouched."""

import difflib
from collections.abc import Mapping
from typing import Any

from dropless.compat.torchtitan.converters import CONVERTER_KEYS, take_converters
from dropless.compat.torchtitan.keys import DORMANT, HINTS, NEAREST_SCHEDULE, REFUSED, RENAMED
from dropless.compat.torchtitan.named_configs import with_named_config
from dropless.messages import DroplessError, notice
from dropless.train.settings import MODEL_OVERRIDES, convert_value
from dropless.train.settings.config import SETTINGS

_LOAD_IN_HF, _LOAD_QUANTIZED = "checkpoint.initial_load_in_hf", "checkpoint.initial_load_in_hf_quantized"
_SCHEDULE = "parallelism.pipeline_parallel_schedule"
_OURS = {"preset", *SETTINGS, *MODEL_OVERRIDES}
_THEIRS = {"module", "config", _LOAD_IN_HF, _LOAD_QUANTIZED, *HINTS, *REFUSED, *DORMANT, *CONVERTER_KEYS}


def translate(given: Mapping[str, Any]) -> dict[str, Any]:
    """Dotted keys and raw values, for `build_config`. Where two spellings name one setting, the later wins."""
    settings: dict[str, Any] = {}
    for spelling, raw in given.items():
        key, value = _current_spelling(spelling, raw)
        settings.pop(key, None)
        settings[key] = value
    settings = with_named_config(settings)

    unused: dict[str, str] = {}  # what has no effect here, and why
    take_converters(settings, unused)
    _take_pretrained(settings)
    for key in [key for key in settings if key in _THEIRS]:
        raw = settings.pop(key)
        rule = HINTS.get(key) or REFUSED.get(key)
        if rule is None or convert_value(key, raw, rule.kind) in rule.harmless:
            continue
        if key in REFUSED:
            raise DroplessError(f"{key} is {raw!s:.100}, which dropless does not support: {rule.reason}. Remove it.")
        unused[key] = rule.reason
    if (schedule := str(settings.get(_SCHEDULE))).lower() in NEAREST_SCHEDULE:
        settings[_SCHEDULE] = NEAREST_SCHEDULE[schedule.lower()]
        unused[f"{_SCHEDULE} {schedule}"] = f"{settings[_SCHEDULE]} runs in its place"
    if str(settings.get("activation_checkpoint.mode")).lower() == "memory_budget":
        settings |= {"activation_checkpoint.mode": "selective", "activation_checkpoint.selective_ac_option": "op"}
        unused["activation_checkpoint.mode memory_budget"] = "selective runs in its place"

    if unused:
        lines = (f"\n  {key}: {reason}." for key, reason in unused.items())
        notice(f"These torchtitan settings change no result, and are not used:{''.join(lines)}")
    return settings


def setting_of(flag: str) -> str:
    """The key that a flag sets, in any period's spelling and with or without `no_`."""
    return _current_spelling(flag, True)[0]


def _renamed(key: str) -> str:
    """A key of any period, as torchtitan 0.2.2 spells it."""
    for old, new in RENAMED.items():
        if key == old or (old.endswith(".") and key.startswith(old)):
            return new + key.removeprefix(old)
    return key


def _current_spelling(spelling: str, raw: Any) -> tuple[str, Any]:
    key = _renamed(spelling)
    if key in _OURS or key in _THEIRS:
        return key, raw
    section, dot, name = spelling.rpartition(".")
    positive = _renamed(section + dot + name.removeprefix("no_"))
    if positive in _OURS or positive in _THEIRS:
        return positive, not convert_value(spelling, raw, bool)

    # A misspelling of one of our own keys is left for `build_config` to explain.
    spellings = {*_OURS, *_THEIRS, *(old for old in RENAMED if not old.endswith("."))}
    for nearest in difflib.get_close_matches(key[:100], sorted(spellings), 1):
        if nearest not in _OURS:
            raise DroplessError(f"There is no setting {spelling[:100]}. Did you mean {nearest}?")
    return key, raw


def _take_pretrained(settings: dict[str, Any]) -> None:
    """torchtitan's way to start from Hugging Face weights. Quantised ones are recognised without being announced."""
    in_hf, quantized = (convert_value(key, settings.pop(key, False), bool) for key in (_LOAD_IN_HF, _LOAD_QUANTIZED))
    if quantized and not in_hf:
        raise DroplessError(f"{_LOAD_QUANTIZED} needs {_LOAD_IN_HF}.")
    if not in_hf:
        return
    if not convert_value("checkpoint.enable", settings.get("checkpoint.enable", False), bool):
        raise DroplessError(
            f"{_LOAD_IN_HF} is set, but checkpoint.enable is not, so torchtitan would start from random weights. "
            "Add --checkpoint.enable, or use --model.from_pretrained."
        )
    path = settings.pop("checkpoint.initial_load_path", None) or settings.get("model.hf_assets_path")
    if not path:
        raise DroplessError(f"{_LOAD_IN_HF} needs the weights' folder, in checkpoint.initial_load_path.")
    settings["model.from_pretrained"] = path
