"""Training scenes under several settings at an equal budget, and comparing the results."""

import itertools
import logging
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from functools import cache
from pathlib import Path
from typing import Any

from torch import Tensor

from fastnerf.config import LIMITS, Config, SceneConfig, flag
from fastnerf.core import backend, distributed
from fastnerf.core.errors import UserError
from fastnerf.core.progress import muted
from fastnerf.outputs.evaluation import compare, evaluate, scorable
from fastnerf.runs import format as runs
from fastnerf.scenes import Scene, load_scene
from fastnerf.training import defaults
from fastnerf.training.ablation_table import Row, Table
from fastnerf.training.fit import fit

log = logging.getLogger(__name__)
Settings = dict[str, Any]
DEFAULT_SECONDS = 120
# On a CPU, the paper's recipe is still a blur after two minutes, and the cheapest row would get most steps.
CPU_ROWS: Settings = {"recipe": "fast", "steps": 1500}


@dataclass(frozen=True)
class Job:
    """One run to train."""

    row: str
    scene: Path | None
    scene_name: str
    config: Config  # with every default resolved
    folder: Path  # within the ablation's


def ablate(
    scene: Path | str | Sequence[Path | str] | None = None,
    out: Path | str | None = None,
    sweep: Mapping[str, Sequence] | None = None,
    views: int | None = 8,
    split: str = "test",
    seeds: Sequence[int] = (),
    lpips: bool = False,
    **settings: Any,
) -> Table:
    """Train and score every combination in `sweep`, such as {"pos_freqs": [0, 5, 10]}, or NeRF's nine rows.

    Each is trained on every scene given, with each of `seeds`. `settings` are `Config` fields for all rows.
    `out` gets the runs, table.csv, runs.csv and sheet.png; the same call carries on after an interruption.
    Under torchrun all processes train each row together.
    """
    sweep, given = sweep or {}, [scene] if isinstance(scene, str | os.PathLike) else scene or []
    if unknown := (settings.keys() | sweep.keys()) - Config.__dataclass_fields__.keys():
        raise UserError(f"ablate has no setting {min(unknown)!r}; fastnerf.Config lists them.")
    if len(seeds) and "seed" in settings.keys() | sweep.keys():
        raise UserError("Give --seeds to average over, or --seed, but not both.")
    settings = _with_defaults(settings, sweep)
    paths: list[Path | None] = [Path(path).expanduser() for path in given]
    repeats: dict[str, Settings] = {f"_seed-{seed}": {"seed": seed} for seed in seeds} or {"": {}}
    plans = [list(_jobs(path, sweep, repeats, settings, split, views)) for path in paths or [None]]
    names = [plan[0].scene_name for plan in plans]
    if len(set(names)) < len(names):
        raise UserError(f"Each scene needs a name of its own, and these are {', '.join(names)}.")
    jobs = [(Path(job.scene_name * (len(plans) > 1), job.folder), job) for plan in plans for job in plan]
    out = distributed.on_first(lambda: _folder(out, names[0], jobs))

    rows: list[Row] = []
    tiles: dict[str, dict[str, tuple[str, Tensor]]] = {name: {} for name in names}
    for number, (folder, job) in enumerate(jobs, 1):
        log.info("Run %d of %d: %s", number, len(jobs), folder)
        run = fit(job.scene, out / folder, resume=True, **asdict(job.config))
        scores = evaluate(run, views, split, job.scene, lpips)
        rows.append(
            Row(job.row, run.step, run.seconds, scores, job.scene_name, run.config, folder.as_posix())
        )
        if distributed.rank() == 0 and job.row not in (shown := tiles[job.scene_name]):
            picture, truth = compare(
                run, runs.open_scene(run, job.scene, split).splits[split], scores.per_view[0].index
            )
            shown.pop("truth", None)  # it goes last
            shown |= {job.row: (f"{job.row}\n{scores.psnr:.2f} dB", picture), "truth": ("truth", truth)}
        del run  # frees the device for the next row
    table = Table(rows)
    distributed.on_first(lambda: table.write(out, [list(shown.values()) for shown in tiles.values()]))
    return table


def _with_defaults(settings: Settings, sweep: Mapping[str, Sequence]) -> Settings:
    given = {*sweep, *(name for name, value in settings.items() if value is not None)}
    paper = bool({"coarse_samples", "fine_samples"} & given)
    settings = {name: value for name, value in settings.items() if value is not None}
    if not {"steps", "seconds"} & given:
        gpu = backend.choose(settings.get("device", "auto")).gpu
        if not (sweep or gpu or paper or settings.get("recipe") == "paper"):
            return CPU_ROWS | settings
        settings["seconds"] = DEFAULT_SECONDS
    return ({"recipe": "paper"} if paper or not sweep else {}) | settings


def _jobs(
    path: Path | None,
    sweep: Mapping[str, Sequence],
    repeats: dict[str, Settings],  # by the ending of each one's folder
    settings: Settings,
    split: str,
    views: int | None,
) -> Iterator[Job]:
    """One scene's runs. Resolving their settings now refuses a bad row before any is trained."""
    read = cache(lambda reading: load_scene(path, reading))

    def scene_for(settings: Settings) -> Scene:
        return read(
            SceneConfig(**{f.name: settings[f.name] for f in fields(SceneConfig) if f.name in settings})
        )

    with muted():
        scene = scene_for(settings)
    scorable(scene, split, views)
    rows = combinations(sweep) if sweep else paper_rows(Config(**settings), len(scene.splits["train"]))
    downscale: Settings = {}  # left to itself, it might differ between rows
    for (name, changes), (ending, seed) in itertools.product(rows.items(), repeats.items()):
        row = downscale | settings | changes | seed
        asked = Config(**row)
        with muted():
            chosen = backend.choose(asked.device, asked.precision)
            config = defaults.plan(asked, scene_for(row), chosen, builtin=path is None)[0]
        downscale = {"downscale": config.downscale}
        yield Job(name, path, scene.name, config, Path(name + ending))


def _folder(out: Path | str | None, name: str, jobs: list[tuple[Path, Job]]) -> Path:
    """A folder in which any run that exists already has exactly its job's settings."""
    if out is None:
        numbered = (Path("runs", f"{name}-ablation" + f"-{n}" * (n > 1)) for n in itertools.count(1))
        return next(folder for folder in numbered if not any(_conflicts(folder, jobs)))
    if conflict := next(_conflicts(Path(out).expanduser(), jobs), None):
        raise UserError(f"{conflict}. Repeat that command, or choose another --out.")
    return Path(out).expanduser()


def _conflicts(out: Path, jobs: list[tuple[Path, Job]]) -> Iterator[str]:
    for folder, job in jobs:
        if (out / folder / runs.MANIFEST).exists():
            stored = asdict(runs.read_manifest(out / folder).config)
            for name, value in asdict(job.config).items():
                if name != "device" and value != stored[name]:
                    what = "for another budget" if name in ("steps", "seconds") else "with other settings"
                    yield f"{out / folder} was trained {what}: {flag(name)} was {stored[name]}, not {value}"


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
