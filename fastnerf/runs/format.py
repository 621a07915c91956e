"""The run folder: plain JSON and safetensors, each file replaced whole. docs/runs.md gives the format."""

import json
import os
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fastnerf.config import Config
from fastnerf.core import backend, distributed
from fastnerf.core.backend import Backend
from fastnerf.core.cameras import Cameras
from fastnerf.core.errors import UserError
from fastnerf.core.fields import converted
from fastnerf.core.files import atomic
from fastnerf.core.space import Space
from fastnerf.core.version import VERSION
from fastnerf.models.base import Model
from fastnerf.models.recipe import Recipe
from fastnerf.models.select import model_class
from fastnerf.runs import check, identity
from fastnerf.runs.run import Run
from fastnerf.runs.tensors import Position, read_tensors, reading, section, write_tensors
from fastnerf.scenes import Scene, load_scene

FORMAT = 4
MANIFEST, CAMERAS, MODEL, RESUME = (
    "run.json",
    "cameras.safetensors",
    "model.safetensors",
    "resume.safetensors",
)
LOG, PREVIEW, TENSORBOARD, POSED, LOCK = "metrics.jsonl", "preview.png", "tensorboard", "scene", ".lock"
NEXT, CROP = ".next", "crop.json"  # see `successor`, and the viewer


@dataclass(frozen=True)
class Manifest:
    config: Config
    space: Space
    recipe: Recipe
    scene: Path | None
    history: list[dict[str, Any]]
    images: dict[str, identity.Digests]


def load(folder: str | os.PathLike, device: str = "auto", precision: str = "auto") -> Run:
    """Open a run for rendering, on any device. It needs nothing outside its folder."""
    folder = Path(folder).expanduser()
    manifest, chosen = read_manifest(folder), backend.choose(device, precision)
    if not (folder / MODEL).exists():
        raise UserError(
            f"{folder} has no {MODEL}. If training was cut short, repeat its command with --resume."
        )
    cameras = read_cameras(folder)
    try:
        tensors, position = read_tensors(folder / MODEL)
    except UserError as error:
        raise UserError(f"{error} Repeating its fit with --resume writes it again.") from error
    chosen = check.checked(chosen, manifest.config, manifest.space, cameras.get("train"))
    with fitting(folder / MODEL):
        model = model_class(manifest.config).stored(
            manifest.config, manifest.space, chosen, tensors, manifest.recipe
        )
    run = Run(model, cameras, manifest.scene, folder, position.step, position.seconds)
    run.history, run.images = manifest.history, manifest.images
    return run


def fitting(path: Path) -> AbstractContextManager:
    """For a block that gives a sound file's tensors to a model."""
    return reading(path, f"does not fit the settings in {MANIFEST}, so one of them is damaged")


def create(folder: Path, run: Run) -> None:
    """Write a finished run that has no training to resume. It appears whole or not at all."""
    check_free(folder)
    with atomic(folder) as partial:
        partial.mkdir()
        write_manifest(partial, run)
        write_tensors(partial / MODEL, run.model.export(), Position(run.step, run.seconds))
    run.folder = folder


def open_scene(run: Run, source: Path | str | Scene | None = None, split: str = "test") -> Scene:
    """The scene that a run was trained on, at its settings; `source` says where it is now.

    Its training views and those of `split` must be as they were.
    """
    source = source or run.data or run.scene
    if source is None and run.images:
        raise UserError("This run was trained on a scene in memory. Give that Scene as `scene`, in Python.")
    if isinstance(source, Path | str) and not Path(source).expanduser().exists():
        raise UserError(f"The scene is not at {source}. Say where it is with --scene.")
    scene = load_scene(source, run.config)
    if difference := identity.difference(scene, run.cameras, run.images, split):
        composed = "" if run.images else " If the run was composed, it has no true images."
        raise UserError(
            f"{scene.path or scene.name} is not as it was when the run was trained: {difference}.{composed}"
        )
    return scene


def check_free(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} already exists and is not an empty folder. Choose another --out.")


def extended(history: list[dict[str, Any]], chosen: Backend, step: int) -> list[dict[str, Any]]:
    """The history of a run that trains on from `step`: an entry for each change of software or device."""
    facts = {"fastnerf": VERSION, "torch": str(torch.__version__), "processes": distributed.size()}
    facts |= chosen.facts()
    earlier = [entry for entry in history if entry["from_step"] < step]
    unchanged = earlier and earlier[-1] | facts == earlier[-1]
    return earlier if unchanged else [*earlier, {"from_step": step} | facts]


def write_manifest(folder: Path, run: Run) -> None:
    scene, root = run.scene and run.scene.resolve(), _root(folder).resolve()
    if scene and scene.is_relative_to(root):
        scene = scene.relative_to(root)  # it moves with the run
    content = {
        "format": FORMAT,
        "scene": scene and str(scene),
        "config": asdict(run.config),
        "space": asdict(run.space),
        "recipe": asdict(run.model.recipe) if isinstance(run.model, Model) else {},  # an edit trains no more
        "history": run.history,
        "images": run.images,
    }
    with atomic(folder / MANIFEST) as partial:
        partial.write_text(json.dumps(content, indent=2) + "\n")
    cameras = {f"{split}.{k}": v for split, group in run.cameras.items() for k, v in group.tensors().items()}
    write_tensors(folder / CAMERAS, cameras)


def read_manifest(folder: Path) -> Manifest:
    if not (folder / MANIFEST).is_file():
        raise UserError(f"{folder} is not a run: it has no {MANIFEST}. `fastnerf fit` makes one.")
    with reading(folder / MANIFEST):
        content = json.loads((folder / MANIFEST).read_bytes())
        if content["format"] not in range(1, FORMAT + 1):
            raise UserError(
                f"{folder} has format {content['format']!r}, and this fastnerf reads {FORMAT}. Upgrade it."
            )
        try:
            return _manifest(_migrated(content), _root(folder))
        except UserError as error:  # it speaks of flags, and the user gave none
            raise ValueError(error) from error


def _migrated(content: dict[str, Any]) -> dict[str, Any]:
    if content["format"] == 1:
        content |= {"recipe": {}, "history": [], "images": {}}
        content["config"] |= {"check_cameras": False, "mask_meaning": "listed"}  # as its scene was read
    if content["format"] <= 2:  # a run keeps the encoding, the priors and the kind of features it began with
        recipe = content["recipe"] = {"depth": 0} | content["recipe"]
        if content["config"]["method"] != "nerf":
            recipe |= {"by_rows": False, "as_bytes": False, "eighth": False, "steady": 0}
            recipe.pop("muon", None)
        elif content["config"]["recipe"] == "fast":
            recipe |= {"first_octave": 0, "octave_step": 1}
            recipe.pop("tighten", None)
    if content["format"] <= 3:
        content["recipe"] |= {"fairness": 0} | (
            {} if content["config"]["method"] == "nerf" else {"smooth": False}
        )
    return content


def _manifest(content: dict[str, Any], root: Path) -> Manifest:
    """People edit run.json, so every value is checked."""
    config = Config(**content["config"])
    needed = ["downscale", "batch_rays", "seconds" if config.seconds else "steps"]
    for name in needed + ["grid"] * (config.method != "nerf"):
        if getattr(config, name) is None:
            raise ValueError(f"{name} must be a number, not null")
    scene = converted("scene", content["scene"], str | None)
    history = [
        entry | {"from_step": converted("from_step", entry["from_step"], int)} for entry in content["history"]
    ]
    images = {
        split: {name: converted("a digest", x, str) for name, x in digests.items()}
        for split, digests in content["images"].items()
    }
    space = _space(content["space"])
    recipe = model_class(config).resolve(config, space).with_values(content["recipe"])
    return Manifest(config, space, recipe, root / scene if scene else None, history, images)


def _space(stored: dict[str, Any]) -> Space:
    space = Space(**stored | {x.name: converted(x.name, stored[x.name], x.type) for x in fields(Space)})
    numbers = [value for name, value in asdict(space).items() if name not in ("kind", "far")]
    rules = {
        "the space's numbers must be finite": all((np.abs(x) < 1e30).all() for x in numbers),
        "scale and ndc must be positive": min(space.scale, *space.ndc) > 0,
        "lower must lie below upper": np.less(space.lower, space.upper).all(),
        "near must lie between 0 and far": 0 <= space.near <= space.far,
        "rotation must be a rotation": abs(np.linalg.det(space.rotation) - 1) < 0.1,
        "up must be a direction": any(space.up),
    }
    if broken := [rule for rule, holds in rules.items() if not holds]:
        raise ValueError(broken[0])
    return space


def _root(folder: Path) -> Path:
    """What a relative scene is relative to."""
    return folder.parent if folder.name == NEXT else folder


def read_cameras(folder: Path) -> dict[str, Cameras]:
    with reading(folder / CAMERAS):
        tensors = read_tensors(folder / CAMERAS)[0]
        splits = sorted({name.partition(".")[0] for name in tensors})
        return {split: Cameras(**section(tensors, split)) for split in splits}
