"""The run folder: plain JSON and safetensors, each file replaced whole. docs/runs.md gives the format."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from fastnerf.config import Config
from fastnerf.core import backend
from fastnerf.core.cameras import Cameras
from fastnerf.core.errors import UserError
from fastnerf.core.files import atomic
from fastnerf.core.space import Space
from fastnerf.models.select import model_class
from fastnerf.runs import check
from fastnerf.runs.run import Run
from fastnerf.scenes import Scene, load_scene

FORMAT = 1
MANIFEST, CAMERAS, MODEL, RESUME = (
    "run.json",
    "cameras.safetensors",
    "model.safetensors",
    "resume.safetensors",
)
LOG, PREVIEW, TENSORBOARD, POSED, LOCK = "metrics.jsonl", "preview.png", "tensorboard", "scene", ".lock"


@dataclass(frozen=True)
class Manifest:
    config: Config
    space: Space
    scene: Path | None


@dataclass(frozen=True)
class Position:
    """How far training had come when a file was saved."""

    step: int = 0
    seconds: float = 0.0
    finished: bool = True


def load(folder: str | os.PathLike, device: str = "auto", precision: str = "auto") -> Run:
    """Open a run for rendering, on any device. It needs nothing outside its folder."""
    folder = Path(folder).expanduser()
    manifest, chosen = read_manifest(folder), backend.choose(device, precision)
    if not (folder / MODEL).exists():
        raise UserError(
            f"{folder} has no {MODEL}. If training was cut short, repeat its command with --resume."
        )
    cameras = read_cameras(folder)
    chosen = check.checked(chosen, manifest.config, manifest.space, cameras.get("train"))
    with reading(folder / MODEL):
        tensors, position = read_tensors(folder / MODEL)
        model = model_class(manifest.config).stored(manifest.config, manifest.space, chosen, tensors)
    return Run(model, cameras, manifest.scene, folder, position.step, position.seconds)


def create(folder: Path, run: Run) -> None:
    """Write a finished run that has no training to resume. It appears whole or not at all."""
    check_free(folder)
    with atomic(folder) as partial:
        partial.mkdir()
        write_manifest(partial, run)
        write_tensors(partial / MODEL, run.model.export(), Position(run.step, run.seconds))
    run.folder = folder


def open_scene(run: Run, path: Path | None = None) -> Scene:
    """The scene that a run was trained on, at its settings; `path` says where it has moved to."""
    path = path or run.scene
    if path is not None and not path.exists():
        raise UserError(f"The scene is not at {path}. Say where it is with --scene.")
    scene = load_scene(path, run.config)
    if "train" in run.cameras and not same_cameras(scene.splits["train"].cameras, run.cameras["train"]):
        raise UserError(
            f"{path or 'The built-in scene'} does not have this run's training cameras. "
            "It is another scene, or the run was composed and has no true images."
        )
    return scene


def same_cameras(a: Cameras, b: Cameras) -> bool:
    pairs = [(a.poses, b.poses), (a.intrinsics, b.intrinsics)]
    return len(a) == len(b) and all(torch.allclose(x, y, rtol=1e-5, atol=1e-6) for x, y in pairs)


def check_free(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} already exists and is not an empty folder. Choose another --out.")


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn whatever a damaged file raises into one message."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except (OSError, ValueError, LookupError, TypeError, RuntimeError, safetensors.SafetensorError) as error:
        cause = " ".join(str(error).split())[:300]
        remedy = " Repeating its fit with --resume writes it again." if path.name == MODEL else ""
        raise UserError(f"{path} is damaged or unreadable: {cause}.{remedy}") from error


def write_manifest(folder: Path, run: Run) -> None:
    scene = run.scene and run.scene.resolve()
    if scene and scene.is_relative_to(folder.resolve()):
        scene = scene.relative_to(folder.resolve())  # it moves with the run
    content = {
        "format": FORMAT,
        "scene": scene and str(scene),
        "config": asdict(run.config),
        "space": asdict(run.space),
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
        if content["format"] != FORMAT:
            raise UserError(
                f"{folder} has format {content['format']!r}, and this fastnerf reads {FORMAT}. Upgrade it."
            )
        space = Space(**{name: _tuples(value) for name, value in dict(content["space"]).items()})
        return Manifest(Config(**content["config"]), space, content["scene"] and folder / content["scene"])


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def read_cameras(folder: Path) -> dict[str, Cameras]:
    with reading(folder / CAMERAS):
        tensors = read_tensors(folder / CAMERAS)[0]
        splits = sorted({name.partition(".")[0] for name in tensors})
        return {split: Cameras(**section(tensors, split)) for split in splits}


def section(tensors: dict[str, Tensor], name: str) -> dict[str, Tensor]:
    return {
        key.removeprefix(name + "."): value for key, value in tensors.items() if key.startswith(name + ".")
    }


def serialize(tensors: dict[str, Tensor], position: Position | None = None) -> bytes:
    copies = {name: x.detach().to("cpu", copy=True).contiguous() for name, x in tensors.items()}
    return safetensors.torch.save(copies, {"position": json.dumps(asdict(position))} if position else None)


def write_tensors(path: Path, tensors: dict[str, Tensor], position: Position | None = None) -> None:
    with atomic(path) as partial:
        partial.write_bytes(serialize(tensors, position))


def read_tensors(path: Path) -> tuple[dict[str, Tensor], Position]:
    with reading(path), safetensors.safe_open(path, "pt") as file:
        position = Position(**json.loads((file.metadata() or {}).get("position", "{}")))
        return {name: file.get_tensor(name).clone() for name in file.keys()}, position  # noqa: SIM118
