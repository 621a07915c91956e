"""An ablation's results: as text, as CSV and as a sheet of renders."""

import csv
import itertools
import logging
import math
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from fastnerf.config import Config
from fastnerf.core import files
from fastnerf.outputs.evaluation import Scores

log = logging.getLogger(__name__)
Line = dict[str, str]  # cells by column
DIGITS = {"psnr": 2, "ssim": 4, "steps": 0, "seconds": 1, "lpips": 4}
METRICS = ("psnr", "ssim", "lpips")
COLUMNS, TILE, CAPTION = 5, 256, 44  # of the sheet: tiles across, their least width, and the text's height


@dataclass(frozen=True)
class Row:
    """One run: a row of the table, on one scene and with one seed."""

    name: str
    steps: int
    seconds: float
    scores: Scores
    scene: str
    config: Config
    folder: str  # within the ablation's

    def figure(self, column: str) -> float | None:
        return getattr(self.scores if column in METRICS else self, column)


@dataclass(frozen=True)
class Table:
    rows: list[Row]

    def summary(self) -> list[Line]:
        """A line for each name: means over scenes and seeds, and the deviation between seeds."""
        return [_line(group) for group in _grouped(self.rows, lambda row: row.name)]

    def runs(self) -> list[Line]:
        return [_line([row]) | {"folder": row.folder} for row in self.rows]

    def __str__(self) -> str:
        summary = self.summary()
        shown = [name for name in (*METRICS, "steps", "seconds") if any(line[name] for line in summary)]
        cells = [["row", *shown]] + [
            [line["row"], *(" +/- ".join(filter(None, (line[x], line.get(f"{x}_std")))) for x in shown)]
            for line in summary
        ]
        first, *widths = (max(map(len, column)) for column in zip(*cells))
        lines = [
            name.ljust(first) + "".join(cell.rjust(max(9, width + 2)) for cell, width in zip(rest, widths))
            for name, *rest in cells
        ]
        return "\n".join([*lines, *dict.fromkeys(str(row.scores.protocol) for row in self.rows)])

    def write(self, out: Path, tiles: list[list[tuple[str, Tensor]]]) -> None:
        """`tiles` has each scene's captioned pictures. A table with runs that this one lacks is kept."""
        suffixes = (f"-{number}" if number > 1 else "" for number in itertools.count(1))
        suffix = next(s for s in suffixes if self._covers(out / f"table{s}.csv", out / f"runs{s}.csv"))
        for name, lines in (("runs", self.runs()), ("table", self.summary())):
            with (
                files.atomic(out / f"{name}{suffix}.csv") as partial,
                partial.open("w", newline="", encoding="utf-8", errors="surrogateescape") as file,
            ):
                writer = csv.DictWriter(file, list(lines[0]))
                writer.writeheader()
                writer.writerows(lines)
        with files.atomic(out / f"sheet{suffix}.png") as partial:
            _sheet(tiles).save(partial)
        log.info("Wrote %s, runs%s.csv and sheet%s.png", out / f"table{suffix}.csv", suffix, suffix)

    def _covers(self, table: Path, runs: Path) -> bool:
        if not runs.exists():
            return not table.exists()
        with runs.open(newline="", encoding="utf-8", errors="surrogateescape") as file:
            return {line.get("folder") for line in csv.DictReader(file)} <= {row.folder for row in self.rows}


def _grouped(rows: list[Row], key: Any) -> list[list[Row]]:
    return [[row for row in rows if key(row) == value] for value in dict.fromkeys(map(key, rows))]


def _line(rows: list[Row]) -> Line:
    means, deviations = {}, {}
    for column, digits in DIGITS.items():
        seeds: Any = [[r.figure(column) for r in g] for g in _grouped(rows, lambda row: row.config.seed)]
        samples = [] if any(None in scenes for scenes in seeds) else list(map(fmean, seeds))
        means[column] = f"{fmean(samples):.{digits}f}" if samples else ""
        if column in METRICS:
            deviations[f"{column}_std"] = f"{stdev(samples):.{digits}f}" if len(samples) > 1 else ""
    settings = [{"scene": row.scene} | asdict(row.config) for row in rows]
    described = {
        f"budget_{name}" if name in DIGITS else name: ";".join(
            dict.fromkeys(_cell(s[name]) for s in settings)
        )
        for name in settings[0]
    }
    return {"row": rows[0].name} | means | deviations | described


def _cell(value: Any) -> str:
    return " ".join(map(str, value)) if isinstance(value, tuple) else "" if value is None else str(value)


def _sheet(scenes: list[list[tuple[str, Tensor]]]) -> Image.Image:
    blocks = [_block(tiles) for tiles in scenes]
    sheet = Image.new("RGB", (max(x.width for x in blocks), sum(x.height for x in blocks)), "white")
    for block, bottom in zip(blocks, itertools.accumulate(x.height for x in blocks)):
        sheet.paste(block, (0, bottom - block.height))
    return sheet


def _block(tiles: list[tuple[str, Tensor]]) -> Image.Image:
    height, width, _ = tiles[0][1].shape
    zoom = math.ceil(TILE / width)
    width, height = zoom * width, zoom * height
    lines = math.ceil(len(tiles) / COLUMNS)
    columns = math.ceil(len(tiles) / lines)
    sheet = Image.new("RGB", (columns * width, lines * (height + CAPTION)), "white")
    draw, font = ImageDraw.Draw(sheet), ImageFont.load_default(15)
    for index, (caption, image) in enumerate(tiles):
        left, top = index % columns * width, index // columns * (height + CAPTION)
        tile = Image.fromarray(image.numpy()).resize((width, height), Image.Resampling.NEAREST)
        sheet.paste(tile, (left, top + CAPTION))
        draw.multiline_text((left + 6, top + 3), caption, "black", font)
    return sheet
