"""Draw docs/performance.svg from the layer and step tables of docs/performance.md."""

import argparse
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"
COLOURS = {"dropless": "#d55e00", "SonicMoE": "#0072b2", "torchtitan": "#999999"}


def table(heading: str) -> dict[str, dict[str, float]]:
    """The first table under a heading: for each row, the first number in each contender's column."""
    section = (DOCS / "performance.md").read_text(encoding="utf-8").split(f"\n{heading}\n")[1]
    lines = section[section.index("\n|") :].split("\n\n")[0].strip().splitlines()
    names, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in lines)
    return {
        row[0]: {
            name: float(cell.split()[0].replace(",", ""))
            for name, cell in zip(names, row, strict=True)
            if name in COLOURS
        }
        for row in rows
    }


def panel(title: str, rows: dict[str, dict[str, float]], left: int) -> str:
    longest = max(value for row in rows.values() for value in row.values())
    parts = [f'<text x="{left}" y="22" font-weight="bold">{title}</text>']
    for group, (label, row) in enumerate(rows.items()):
        top = 38 + group * 270 // len(rows)
        parts.append(f'<text x="{left + 82}" y="{top + 7 * len(row) + 4}" text-anchor="end">{label}</text>')
        for bar, (name, value) in enumerate(row.items()):
            width, y = 260 * value / longest, top + 14 * bar
            parts.append(f'<rect x="{left + 90}" y="{y}" width="{width:.1f}" height="12" fill="{COLOURS[name]}"/>')
            parts.append(f'<text x="{left + 94 + width:.1f}" y="{y + 10}" font-size="11">{value:,g}</text>')
    return "\n".join(parts)


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    legend = (
        f'<text x="{300 + 100 * place}" y="322" fill="{colour}" font-weight="bold">■ {name}</text>'
        for place, (name, colour) in enumerate(COLOURS.items())
    )
    pieces = [
        '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 860 335" font-family="sans-serif" font-size="12">',
        '<rect width="860" height="335" fill="white"/>',
        panel("One layer, forward and backward, ms (lower is better)", table("## The layer"), 15),
        panel("Training, tokens a second (higher is better)", table("## The training step"), 445),
        *legend,
        "</svg>\n",
    ]
    (DOCS / "performance.svg").write_text("\n".join(pieces), encoding="utf-8")
