"""From a path to a scene: recognise the layout, read it, split it and choose its space."""

import os
from dataclasses import replace
from pathlib import Path

from fastnerf.config import SceneConfig
from fastnerf.core.cameras import evenly_spaced
from fastnerf.core.errors import UserError
from fastnerf.scenes import builtin
from fastnerf.scenes.backdrop import find_backdrop
from fastnerf.scenes.capture import Capture, View, check_lenses
from fastnerf.scenes.geometry import choose_space
from fastnerf.scenes.layouts import read_capture
from fastnerf.scenes.scene import Scene, Split, finest_downscale

HOLD_OUT = 8


def load_scene(path: Path | str | Scene | None, config: SceneConfig = SceneConfig()) -> Scene:  # noqa: B008 (frozen)
    """Read a scene's cameras and image headers; None is the built-in scene.

    The only pixels decoded are those of three training images, to see what lies behind the subject.
    """
    if isinstance(path, Scene):
        return _reread(path, config)
    if path is None:
        return build_scene("builtin", builtin.capture(), config)
    path = Path(path).expanduser()
    name = Path(os.path.abspath(path.parent if path.is_file() else path)).name
    return replace(build_scene(name, read_capture(path), config), path=path.absolute())


def _reread(scene: Scene, config: SceneConfig) -> Scene:
    """A scene keeps whatever its caller changed in it, unless more than the downscale is to differ."""
    downscale = config.downscale or scene.downscale
    if replace(config.reading(), downscale=None) != replace(scene.settings, downscale=None):
        if scene.capture is None:
            raise UserError(
                f"The scene {scene.name} was put together by hand, so only its downscale can be set."
            )
        scene = replace(build_scene(scene.name, scene.capture, config), path=scene.path)
    return scene.reduced(downscale)


def build_scene(name: str, capture: Capture, config: SceneConfig) -> Scene:
    return replace(_assembled(name, capture, config), settings=config.reading(), capture=capture)


def _assembled(name: str, capture: Capture, config: SceneConfig) -> Scene:
    splits = _split(capture, config)
    check_lenses(splits["train"])
    backdrop = find_backdrop(splits["train"])
    space = choose_space(capture, config, backdrop)
    splits["train"] = _chosen(splits["train"], config)
    downscale = config.downscale or max(map(finest_downscale, splits.values()))
    sized = {key: Split(views, downscale, config.pixel_corners) for key, views in splits.items()}
    return Scene(name, capture.layout, space, sized, backdrop.transparent, capture.points)


def _chosen(views: list[View], config: SceneConfig) -> list[View]:
    indices = config.train_indices or evenly_spaced(len(views), config.train_views)
    if max(indices) >= len(views):
        raise UserError(
            f"--train-indices must be below {len(views)}, the number of training views, not {max(indices)}."
        )
    return [views[index] for index in indices]


def _split(capture: Capture, config: SceneConfig) -> dict[str, list[View]]:
    splits = {name: views for name, views in capture.splits.items() if views}
    if "train" not in splits:
        raise UserError("The scene's splits leave no view to train on.")
    if len(splits) > 1:
        if "test" not in splits:
            splits["test"] = splits["val"]
        return splits
    views = sorted(splits["train"], key=lambda view: view.name)
    if config.train_all or len(views) == 1:
        return {"train": views}
    return {"train": [view for i, view in enumerate(views) if i % HOLD_OUT], "test": views[::HOLD_OUT]}
