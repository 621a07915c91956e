"""What was read from a scene and decided about it, as text, JSON or a drawing."""

import json
from dataclasses import asdict, dataclass, fields
from itertools import combinations, product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont

from fastnerf.config import Config, SceneConfig
from fastnerf.core import backend
from fastnerf.core.errors import UserError
from fastnerf.core.files import atomic
from fastnerf.core.space import INNER
from fastnerf.models.select import model_class
from fastnerf.outputs.originals import check_not_original
from fastnerf.scenes import Scene, load_scene
from fastnerf.scenes.geometry import Rig

PANEL, MARGIN, SUPERSAMPLE = 600, 40, 2  # pixels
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

    up = np.array(space.up)
    right = next(axis for axis in np.array(space.rotation) if abs(axis @ up) < 0.8)
    right = (right - (right @ up) * up) / np.sqrt(1 - (right @ up) ** 2)
    frame = np.stack([right, np.cross(up, right), up], axis=1)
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
        for x, y in dots[(np.abs(dots) < side).all(axis=1)].tolist():
            pen.rectangle((x - 1, y - 1, x + 1, y + 1), COLOURS["points"])
        for name, segments in zip(lines, strokes):
            for segment in segments.reshape(-1, 4).tolist():
                pen.line(segment, COLOURS[name], SUPERSAMPLE)
        pen.rectangle((0, 0, side - 1, side - 1), outline=COLOURS["points"])
        pen.text((side / 2, MARGIN / 2 * SUPERSAMPLE), title, "black", font, "mm")
        sheet.paste(panel, (index * side, 0))
    pen, left = ImageDraw.Draw(sheet), float(MARGIN)
    for name, text in (
        {name: f"{len(rig.views)} {name}" for name, rig in rigs.items()} | {"bounds": label}
    ).items():
        pen.text((left, side - MARGIN / 2 * SUPERSAMPLE), text, COLOURS[name], font, "lm")
        left += pen.textlength(text, font) + MARGIN
    return sheet.reduce(SUPERSAMPLE)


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
    return corners[[[a, b] for a, b in combinations(range(8), 2) if (a ^ b).bit_count() == 1]], label
