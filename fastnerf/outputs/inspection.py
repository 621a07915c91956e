"""What was read from a scene and decided about it, as text, JSON or a drawing."""

import json
import math
from dataclasses import asdict, dataclass, fields
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont

from fastnerf.config import Config, SceneConfig
from fastnerf.core import backend
from fastnerf.core.crop import EDGES, upright_axes
from fastnerf.core.errors import UserError
from fastnerf.core.files import atomic
from fastnerf.core.space import INNER
from fastnerf.models.select import model_class
from fastnerf.outputs.originals import check_not_original
from fastnerf.scenes import Scene, load_scene
from fastnerf.scenes.geometry import Rig

PANEL, MARGIN, LEGEND, SUPERSAMPLE = 600, 44, 30, 2  # pixels
COLOURS = {"train": "#2563eb", "val": "#16a34a", "test": "#ea580c", "bounds": "#111111", "points": "#9ca3af"}
PICTURES = (".png", ".jpg", ".jpeg", ".webp")


@dataclass(frozen=True)
class Inspection:
    scene: Scene
    facts: dict[str, Any]

    def json(self) -> str:
        return json.dumps(self.facts, indent=2)

    def __str__(self) -> str:
        facts, memory = self.facts, self.facts["memory"]
        features = [name for name in ("alpha", "masks", "distortion") if facts[name]]
        lines = [
            self.scene.describe(),
            f"Images: {', '.join(features) or 'opaque, no masks, no distortion'}; "
            + "background ({:.3g}, {:.3g}, {:.3g})".format(*facts["background"]),
            f"Memory: {memory['images'] / 1e6:,.1f} MB for the training images, and about "
            f"{memory['training'] / 1e6:,.0f} MB to train the default model; "
            f"{memory['free'] / 1e6:,.0f} MB are free on {memory['device']}",
        ]
        if facts["render_only"]:
            lines.insert(2, f"Poses without an image, for rendering only: {facts['render_only']}")
        return "\n".join(lines)


def inspect(path: Path | None, config: SceneConfig, drawing: Path | None = None) -> Inspection:
    """Read a scene as training would, and draw it if given a file name."""
    if drawing and drawing.suffix.lower() not in PICTURES:
        raise UserError(f"--draw {drawing}: the name must end in one of {', '.join(PICTURES)}.")
    if drawing:
        check_not_original("--draw", drawing, path)
    scene = load_scene(path, config)
    space, train = scene.space, scene.splits["train"]
    chosen = backend.choose()
    settings = Config(**{field.name: getattr(config, field.name) for field in fields(SceneConfig)})
    model = model_class(settings)
    settings = model.complete(settings, space, chosen, int(train.cameras.sizes.max()))
    geometry = asdict(space)
    facts = {
        "name": scene.name,
        "layout": scene.layout,
        "space": geometry.pop("kind"),
        "views": {name: len(split) for name, split in scene.splits.items()},
        "render_only": sum(
            not split.has_image(i) for split in scene.splits.values() for i in range(len(split))
        ),
        "downscale": scene.downscale,
        "sizes": torch.cat([split.cameras.sizes for split in scene.splits.values()]).unique(dim=0).tolist(),
        "alpha": scene.has_alpha,
        "masks": train.masked,
        "distortion": train.cameras.distortion is not None,
        "background": geometry.pop("background"),
        "bounds": geometry,
        "memory": {
            "images": train.nbytes,
            "training": model.memory(settings, space, chosen),
            "free": chosen.free_memory(),
            "device": str(chosen.device),
        },
    }
    if drawing:
        with atomic(drawing) as file:
            draw(scene).save(file)
    return Inspection(scene, facts)


def draw(scene: Scene) -> Image.Image:
    """Cameras, bounds and points, seen from above and from two sides."""
    space = scene.space
    rigs = {name: Rig(list(split.views)) for name, split in scene.splits.items()}
    bounds, label = _bounds(scene)
    extent = np.concatenate([bounds.reshape(-1, 3), *(rig.positions for rig in rigs.values())])
    length = 0.035 * np.ptp(extent, axis=0).max()
    lines = {name: _frusta(rig, length) for name, rig in rigs.items()} | {"bounds": bounds}
    points = np.empty((0, 3)) if scene.points is None else scene.points

    upright = upright_axes(space).numpy()
    vertical = int(np.abs(space.up).argmax())
    order = [(vertical + shift) % 3 for shift in (1, 2, 0)]  # right, away and up
    signs = np.sign(space.up[vertical]) ** np.array([0, 1, 1])
    frame = upright[order].T * signs
    extent = np.concatenate([part.reshape(-1, 3) for part in lines.values()]) @ frame
    middle, side = (extent.min(axis=0) + extent.max(axis=0)) / 2, PANEL * SUPERSAMPLE
    zoom = (PANEL - 2 * MARGIN) * SUPERSAMPLE / np.ptp(extent, axis=0).max()

    sheet = Image.new("RGB", (3 * side, side), "white")
    font = ImageFont.load_default(14 * SUPERSAMPLE)
    for index, (title, axes) in enumerate(
        {"From above": [0, 1], "From the front": [0, 2], "From the side": [1, 2]}.items()
    ):
        panel = Image.new("RGB", (side, side), "white")
        pen = ImageDraw.Draw(panel)
        dots, *strokes = (
            ((x @ frame - middle)[..., axes] * [zoom, -zoom] + side / 2) for x in (points, *lines.values())
        )
        for along, axis in enumerate(axes):
            _rule(pen, font, along, "xyz"[order[axis]], signs[axis] * middle[axis], signs[axis] * zoom)
        for x, y in dots[(np.abs(dots) < side).all(axis=1)].tolist():
            pen.rectangle((x - 1, y - 1, x + 1, y + 1), COLOURS["points"])
        for name, segments in zip(lines, strokes):
            for segment in segments.reshape(-1, 4).tolist():
                pen.line(segment, COLOURS[name], SUPERSAMPLE)
        pen.rectangle((0, 0, side - 1, side - 1), outline=COLOURS["points"])
        pen.text((side / 2, MARGIN / 2 * SUPERSAMPLE), title, "black", font, "mm")
        sheet.paste(panel, (index * side, 0))
    pen, left = ImageDraw.Draw(sheet), float(3 * MARGIN)
    if not np.allclose(upright, np.eye(3), atol=1e-3):
        note = "The axes are those of --crop: the scene's, tilted to stand upright."
        pen.text((2.5 * side, side - LEGEND * SUPERSAMPLE), note, "black", font, "mm")
    for name, text in (
        {name: f"{len(rig.views)} {name}" for name, rig in rigs.items()} | {"bounds": label}
    ).items():
        pen.text((left, side - LEGEND * SUPERSAMPLE), text, COLOURS[name], font, "lm")
        left += pen.textlength(text, font) + MARGIN
    return sheet.reduce(SUPERSAMPLE)


def ticks(middle: float, reach: float) -> list[tuple[float, str]]:
    """Three to eight round values within `reach` of `middle`, and how to write them."""
    power = math.floor(math.log10(reach / 2))
    step = next(x * 10.0**power for x in (1, 2, 5, 10) if x * 10.0**power > reach / 4)
    values = step * np.arange(math.ceil((middle - reach) / step), math.floor((middle + reach) / step) + 1)
    return [(value, f"{value:.{max(0, -power)}f}") for value in values.tolist()]


def _rule(pen: ImageDraw.ImageDraw, font: Any, along: int, name: str, middle: float, zoom: float) -> None:
    """Numbered grid lines for a panel's axis: `along` is 0 across and 1 up. A negative `zoom` reverses it."""
    side, edge = PANEL * SUPERSAMPLE, 4 * SUPERSAMPLE
    for value, text in ticks(middle, (side / 2 - MARGIN * SUPERSAMPLE) / abs(zoom)):
        at = side / 2 + (value - middle) * zoom * (-1 if along else 1)
        pen.line((0, at, side, at) if along else (at, 0, at, side), "#e5e7eb", SUPERSAMPLE)
        pen.text((edge, at) if along else (at, side - edge), text, "#4b5563", font, "lm" if along else "md")
    pen.text(
        (edge, edge) if along else (side - edge, side - edge), name, "black", font, "la" if along else "rd"
    )


def _frusta(rig: Rig, length: float) -> np.ndarray:  # [8 V, 2, 3] line segments
    origins, directions = (x.numpy().reshape(-1, 4, 3)[:, [0, 1, 3, 2]] for x in rig.rays(2))
    corners = origins + length * directions / np.linalg.norm(directions, axis=2, keepdims=True)
    starts = np.concatenate([origins, np.roll(corners, 1, axis=1)])
    return np.stack([starts, np.concatenate([corners, corners])], axis=2).reshape(-1, 2, 3)


def _bounds(scene: Scene) -> tuple[np.ndarray, str]:  # [12, 2, 3] line segments
    space = scene.space
    corners, label = np.array(list(product(*zip(space.lower, space.upper)))), "bounded: the box"
    if space.kind == "unbounded":
        corners, label = np.sign(corners) * INNER, "unbounded: the uncontracted cube"
    elif space.kind == "forward":
        depth = np.where(corners[:, 2:] < 0, 1, min(space.far * space.scale, 4))
        corners, label = (
            np.hstack([corners[:, :2] / space.ndc, -np.ones((8, 1))]) * depth,
            "forward: the start of the frustum",
        )
    corners = space.to_scene(corners)
    return corners[EDGES], label
