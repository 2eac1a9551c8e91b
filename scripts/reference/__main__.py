"""Writes the generated pages into docs/reference."""

from pathlib import Path

from scripts.reference import commands, manifest, metrics, parallelism, rules

FOLDER = Path(__file__).parents[2] / "docs" / "reference"
PAGES = {
    "commands.md": commands.page,
    "manifest.md": manifest.page,
    "metrics.md": metrics.page,
    "parallelism.md": parallelism.page,
    "rules.md": rules.page,
}

if __name__ == "__main__":
    for name, page in PAGES.items():
        (FOLDER / name).write_text(page(), encoding="utf-8")
