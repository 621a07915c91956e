"""Training one scene under several settings at an equal budget, and comparing the results."""

import csv
import itertools
import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from fastnerf.config import LIMITS, Config, SceneConfig, flag
from fastnerf.core import distributed, files
from fastnerf.core.errors import UserError
from fastnerf.outputs.evaluation import Scores, compare, evaluate, scorable
from fastnerf.runs import format as runs
from fastnerf.scenes import load_scene
from fastnerf.training.fit import fit

log = logging.getLogger(__name__)
Settings = dict[str, Any]
DEFAULT_SECONDS = 120
COLUMNS, TILE, CAPTION = 5, 256, 44  # of the sheet: tiles across, their least width, and the text's height


@dataclass(frozen=True)
class Row:
    name: str  # also its run's folder
    steps: int
    seconds: float
    scores: Scores


@dataclass(frozen=True)
class Table:
    rows: list[Row]

    def cells(self) -> list[list[str]]:
        """A header, then a line per row."""
        lines = [["row", "psnr", "ssim", "steps", "seconds"]]
        for row in self.rows:
            ssim = "" if row.scores.ssim is None else f"{row.scores.ssim:.4f}"
            lines.append([row.name, f"{row.scores.psnr:.2f}", ssim, str(row.steps), f"{row.seconds:.1f}"])
        return lines

    def __str__(self) -> str:
        width = max(len(line[0]) for line in self.cells())
        lines = [name.ljust(width) + "".join(cell.rjust(9) for cell in rest) for name, *rest in self.cells()]
        return "\n".join([*lines, str(self.rows[0].scores.protocol)])


def ablate(
    scene: Path | str | None = None,
    out: Path | str | None = None,
    sweep: Mapping[str, Sequence] | None = None,
    views: int | None = 8,
    split: str = "test",
    **settings: Any,
) -> Table:
    """Train and score every combination in `sweep`, such as {"pos_freqs": [0, 5, 10]}, or NeRF's nine rows.

    `settings` are `Config` fields for all rows. `out` gets a run per row, table.csv and sheet.png; the same
    call carries on after an interruption. Under torchrun all processes train each row together.
    """
    scene = None if scene is None else Path(scene).expanduser()
    sweep = sweep or {}
    if not sweep or {"coarse_samples", "fine_samples"} & (sweep.keys() | settings.keys()):
        settings.setdefault("recipe", "paper")
    if not {"steps", "seconds"} & {*sweep, *(name for name, value in settings.items() if value is not None)}:
        settings["seconds"] = DEFAULT_SECONDS
    reading = {f.name: settings[f.name] for f in fields(SceneConfig) if f.name in settings}
    source = load_scene(scene, SceneConfig(**reading))
    shown = scorable(source, split, views)[0]
    plan = combinations(sweep) if sweep else paper_rows(Config(**settings), len(source.splits["train"]))
    for changes in plan.values():
        Config(**settings | changes)  # refuses a bad row before any is trained
    out = Path("runs", f"{source.name}-ablation") if out is None else Path(out).expanduser()

    for name, changes in plan.items():
        _check_budget(out / name, Config(**settings | changes))

    rows, tiles = [], []
    for number, (name, changes) in enumerate(plan.items(), 1):
        log.info("Row %d of %d: %s", number, len(plan), name)
        run = fit(scene, out / name, resume=True, **settings | changes)
        settings["downscale"] = run.config.downscale  # left to itself, it might differ between rows
        rows.append(Row(name, run.step, run.seconds, evaluate(run, views, split, scene)))
        if distributed.rank() == 0:
            picture, truth = compare(run, runs.open_scene(run, scene).splits[split], shown)
            tiles.append((f"{name}\n{rows[-1].scores.psnr:.2f} dB", picture))
        del run  # frees the device for the next row
    table = Table(rows)
    distributed.on_first(lambda: _write(out, table, [*tiles, ("truth", truth)]))
    return table


def _check_budget(folder: Path, asked: Config) -> None:
    if (folder / runs.RESUME).exists():
        stored = runs.read_manifest(folder).config
        if (stored.steps, stored.seconds) != (asked.steps, asked.seconds):
            raise UserError(
                f"{folder} was trained for another budget. Repeat that one, or choose another --out."
            )


def combinations(sweep: Mapping[str, Sequence]) -> dict[str, Settings]:
    """The settings that each row of a sweep changes, by its name."""
    rows = [dict(zip(sweep, values)) for values in itertools.product(*sweep.values())]
    if not rows:
        raise UserError("A sweep needs at least one value for each of its settings")
    return {"_".join(f"{flag(name)[2:]}-{value}" for name, value in row.items()): row for row in rows}


def paper_rows(config: Config, train_views: int) -> dict[str, Settings]:
    """The settings that each row of NeRF's Table 2 changes. Its 25 and 50 images are a quarter and a half."""
    if config.method != "nerf":
        raise UserError("The nine rows are NeRF's. For DIVeR give a sweep, such as --grid 64 128.")
    no_encoding: Settings = {"pos_freqs": 0, "dir_freqs": 0}
    single: Settings = {}
    if config.recipe == "paper":  # as many evaluations a ray as both networks make
        samples = min(2 * config.coarse_samples + config.fine_samples, LIMITS["coarse_samples"][1])
        single = {"coarse_samples": samples, "fine_samples": 0}
    else:
        log.info("Leaving out row 4: --recipe fast has one network in any case.")
    quarter, half = math.ceil(train_views / 4), math.ceil(train_views / 2)
    return {
        "1-minimal": no_encoding | {"view_dirs": False} | single,
        "2-no-encoding": no_encoding,
        "3-no-view-dirs": {"view_dirs": False},
        **({"4-one-network": single} if single else {}),
        f"5-views-{quarter}": {"train_views": quarter},
        f"6-views-{half}": {"train_views": half},
        "7-frequencies-5": {"pos_freqs": 5, "dir_freqs": 2},
        "8-frequencies-15": {"pos_freqs": 15, "dir_freqs": 6},
        "9-complete": {},
    }


def _write(out: Path, table: Table, tiles: list[tuple[str, Tensor]]) -> None:
    with files.atomic(out / "table.csv") as partial, partial.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(table.cells())
    with files.atomic(out / "sheet.png") as partial:
        _sheet(tiles).save(partial)
    log.info("Wrote %s and %s", out / "table.csv", out / "sheet.png")


def _sheet(tiles: list[tuple[str, Tensor]]) -> Image.Image:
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
