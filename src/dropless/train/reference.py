"""The list of settings that `--help` prints and docs/settings.md holds."""

import textwrap
import typing
from dataclasses import Field
from typing import Any, Literal

from dropless.train.config import SECTIONS, SETTINGS
from dropless.train.presets import PRESETS
from dropless.train.settings import MODEL_OVERRIDES, toml_value


def settings_help() -> dict[str, list[tuple[str, str]]]:
    """Rows of (flag, explanation) under their headings."""
    sections = {"Presets": [("PRESET", ", ".join(PRESETS))]}
    for section in SECTIONS:
        sections[f"[{section}]"] = [
            (f"--{key}", _explanation(field) + (f"  [default: {default}]" if (default := _default(field)) else ""))
            for key, field in _settings_in(section)
        ]
    sections["[model]"].append(("--model.KEY", f"Overrides the flavour's own: {_override_names()}."))
    return sections


def settings_markdown() -> str:
    """A table for each section."""
    lines = []
    for section in SECTIONS:
        lines += [f"## `[{section}]`", "", "| Key | Default | Meaning |", "|---|---|---|"]
        for _, field in _settings_in(section):
            default = f"`{_default(field)}`" if _default(field) else ""
            lines.append(f"| `{field.name}` | {default} | {_explanation(field)} |")
        if section == "model":
            text = f"These keys override the flavour's own values (see [models](models.md)): {_override_names()}."
            lines += ["", textwrap.fill(text, 120)]
        lines.append("")
    return "\n".join(lines)


def _settings_in(section: str) -> list[tuple[str, Field[Any]]]:
    return [(key, field) for key, field in SETTINGS.items() if key.startswith(f"{section}.")]


def _explanation(field: Field[Any]) -> str:
    kinds = (field.type, *typing.get_args(field.type))
    choices = [
        f"`{choice}`" for kind in kinds if typing.get_origin(kind) is Literal for choice in typing.get_args(kind)
    ]
    text = field.metadata["help"]
    return text if all(choice in text for choice in choices) else f"{text} One of {', '.join(choices)}."


def _default(field: Field[Any]) -> str:
    return "" if field.default in (None, ()) else toml_value(field.default)


def _override_names() -> str:
    return ", ".join(f"`{key.partition('.')[2]}`" for key in MODEL_OVERRIDES)


if __name__ == "__main__":
    print(settings_markdown())
