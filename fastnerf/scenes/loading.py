"""From a path to a scene: recognise the layout, read it, split it and choose its space."""

import logging
import os
from dataclasses import replace
from pathlib import Path

import numpy as np

from fastnerf.config import SceneConfig
from fastnerf.core.cameras import evenly_spaced
from fastnerf.core.errors import UserError
from fastnerf.scenes import builtin
from fastnerf.scenes.backdrop import find_backdrop
from fastnerf.scenes.capture import Capture, View, check_lenses
from fastnerf.scenes.geometry import choose_space
from fastnerf.scenes.layouts import read_capture
from fastnerf.scenes.masks import masked
from fastnerf.scenes.scene import Scene, Split, finest_downscale
from fastnerf.scenes.survey import survey_thumbnails, surveyed

log = logging.getLogger(__name__)
HOLD_OUT = 8


def load_scene(path: Path | str | Scene | None, config: SceneConfig = SceneConfig()) -> Scene:  # noqa: B008 (frozen)
    """Read a scene's cameras and image headers; None is the built-in scene.

    The only pixels decoded are thumbnails of some images, to check the cameras and choose the space.
    """
    if isinstance(path, Scene):
        return _reread(path, config)
    if path is None:
        return build_scene("builtin", builtin.capture(), config)
    capture = read_capture(path := Path(path).expanduser())
    named = path if capture.layout == "deepvoxels" else capture.root or path
    return replace(build_scene(Path(os.path.abspath(named)).name, capture, config), path=path.absolute())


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
    capture = masked(capture, config)
    splits, points = _split(capture, config), capture.points
    splits["train"] = _chosen(splits["train"], config)
    thumbnails = survey_thumbnails(capture.splits["train"]) if config.check_cameras else None
    if thumbnails:
        capture = surveyed(capture, thumbnails)
        strays = set(thumbnails.views) - set(capture.splits["train"])
        thumbnails = thumbnails.without(strays)
        splits = {key: kept for key, part in splits.items() if (kept := [v for v in part if v not in strays])}
        if "train" not in splits:
            raise UserError("The only views chosen for training are those that were left out.")
    check_lenses(splits["train"])
    backdrop = find_backdrop(splits["train"])
    space = choose_space(capture, config, backdrop, thumbnails)
    downscale = config.downscale or max(map(finest_downscale, splits.values()))
    sized = {key: Split(views, downscale, config.pixel_corners) for key, views in splits.items()}
    return Scene(name, capture.layout, space, sized, backdrop.transparent, points)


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
        splits = _without_repeats(splits)
        if "val" in splits and "test" not in splits:
            splits["test"] = splits["val"]
        return splits
    views = sorted(splits["train"], key=lambda view: view.name)
    if config.train_all or len(views) == 1:
        return {"train": views}
    return {"train": [view for i, view in enumerate(views) if i % HOLD_OUT], "test": views[::HOLD_OUT]}


def _without_repeats(splits: dict[str, list[View]]) -> dict[str, list[View]]:
    """A view is not held out if its camera is trained on, whatever its file is called."""

    def camera(view: View) -> tuple[float, ...]:
        return *view.pose.round(6).flat, *(np.reshape(view.intrinsics, (2, 2)) / view.size).round(4).flat

    trained, result = set(map(camera, splits["train"])), {}
    for name, views in splits.items():
        kept = [view for view in views if name == "train" or not view.picture or camera(view) not in trained]
        if len(kept) < len(views):
            log.warning(
                "%d of the %d %s views are also training views, so they are not scored as held out.",
                len(views) - len(kept),
                len(views),
                name,
            )
        if kept:
            result[name] = kept
    return result
