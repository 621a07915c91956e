"""Refusing cameras whose pictures fit another reading of the same numbers far better.

Poor agreement alone never refuses a scene: bare and shiny ones agree poorly under every reading.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import numpy as np

from fastnerf.core.errors import UserError
from fastnerf.scenes.stereo import FOUND, Matches, match
from fastnerf.scenes.thumbnails import Pinholes, Thumbnails

log = logging.getLogger(__name__)
OPENGL, OPENCV, LLFF = (
    "right, up, backward (OpenGL)",
    "right, down, forward (OpenCV)",
    "down, right, backward (LLFF)",
)
# Each convention's axes, as columns, in OpenGL's.
AXES = {
    OPENGL: np.eye(3),
    OPENCV: np.diag([1, -1, -1]),
    "left, up, forward (PyTorch3D)": np.diag([-1, 1, -1]),
    LLFF: np.array([[0, 1, 0], [-1, 0, 0], [0, 0, 1]]),
}
TO_WORLD, TO_CAMERA = "camera-to-world", "world-to-camera"
# Between each form and camera-to-world, in either direction.
FORMS: dict[str, Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]] = {
    TO_WORLD: lambda r, t: (r, t),
    TO_CAMERA: lambda r, t: (r.transpose(0, 2, 1), -r.transpose(0, 2, 1) @ t),
    "camera positions beside world-to-camera rotations": lambda r, t: (r.transpose(0, 2, 1), t),
}
CONVENTIONS = {
    "colmap": (TO_CAMERA, OPENCV),
    "nsvf": (TO_WORLD, OPENCV),
    "deepvoxels": (TO_WORLD, OPENCV),
    "llff": (TO_WORLD, LLFF),
}
FINALISTS = 2
MIN_WINS = 35  # patches


class Reading(NamedTuple):
    cameras: Pinholes
    advice: str
    # Reflections in a curved mirror fit a longer lens, or a turned camera, somewhat better than the truth.
    mirrors_favour: bool = True


def check_reading(
    cameras: Pinholes, thumbnails: Thumbnails, references: Sequence[int], given: Matches, layout: str
) -> None:
    """Screen the other readings on a few patches, and compare the best with `given` on all of its own."""
    readings = list(_other_intrinsics(cameras, thumbnails.views[0].size))
    if given.agreement < 0.5:
        readings += _other_conventions(cameras, *CONVENTIONS.get(layout, (TO_WORLD, OPENGL)))
    patches = given.errors.shape[1]
    readings.sort(key=lambda r: -_merit(match(r.cameras, thumbnails, references[::2], patches // 2)))
    finalists = [(match(r.cameras, thumbnails, references, patches), r) for r in readings[:FINALISTS]]
    other, reading = max(finalists, key=lambda finalist: _merit(finalist[0]))
    wins, losses = _clearly_better(other, given), _clearly_better(given, other)
    if not other.reliable or wins.sum() <= 6 * losses.sum() + MIN_WINS:
        return
    # Among cameras that still look the same way, the edges and shading of a bare object prove nothing.
    turned = (reading.cameras.middle_rays * cameras.middle_rays).sum(axis=1).mean() < 0.98
    if not turned and (wins & other.cornered).sum() < 10:
        return
    evidence = (
        f"{reading.advice} Read that way, {wins.sum()} of {given.tried.sum()} patches match neighbouring "
        f"views better, and {losses.sum()} worse."
    )
    if reading.mirrors_favour and other.support < 2 * given.support + 0.05:
        log.warning("Unless the scene is mostly a mirror, its cameras are wrong. %s", evidence)
    else:
        raise UserError(
            f"The cameras do not fit the images. {evidence} --no-check-cameras uses them as they are."
        )


def _merit(matches: Matches) -> float:
    return float(
        (FOUND - matches.errors).clip(min=0).sum().round(3)
    )  # rounded, so that equals keep their order


def _clearly_better(first: Matches, second: Matches) -> np.ndarray:  # [G, N] bool
    return first.found & second.tried & (first.errors < 0.6 * second.errors)


def _other_conventions(cameras: Pinholes, form: str, axes: str) -> Iterator[Reading]:
    stored = FORMS[form](cameras.poses[..., :3] @ AXES[axes], cameras.poses[..., 3:])
    for other_form, other_axes in product(FORMS, AXES):
        # A curved mirror can fit cameras that are upside down far better than the true ones.
        upside_down = np.array_equal(AXES[other_axes], AXES[axes] * [-1, -1, 1])
        if other_form != form or not (other_axes == axes or upside_down):
            rotations, positions = FORMS[other_form](*stored)
            yield Reading(
                replace(cameras, poses=np.concatenate([rotations @ AXES[other_axes].T, positions], axis=2)),
                f"The poses seem to be {other_form}, with axes {other_axes}. Convert them to {form}, with "
                f"axes {axes}.",
            )


def _other_intrinsics(cameras: Pinholes, size: tuple[int, int]) -> Iterator[Reading]:
    """As if they described larger or smaller images, which a principal point far from the middle suggests."""

    def advice(factor: float, names: str) -> str:
        return (
            f"The intrinsics seem to describe images of about {size[0] / factor:.0f}×{size[1] / factor:.0f}, "
            f"but the images are {size[0]}×{size[1]}. Multiply {names} by about {factor:.3g}."
        )

    described = np.median(cameras.centres + 1)  # the size whose middle that is, over the true size
    if described > 0 and not 0.87 < described < 1.15:
        whole = round(described) if described > 1 else 1 / round(1 / described)
        factor = float(1 / (whole if abs(whole / described - 1) < 0.05 else described))
        yield Reading(
            replace(cameras, focals=factor * cameras.focals, centres=factor * (cameras.centres + 1) - 1),
            advice(factor, "the focal lengths and the principal point"),
            mirrors_favour=False,
        )
    for factor in (1 / 2, 2, 1 / 4, 4):
        yield Reading(
            replace(cameras, focals=factor * cameras.focals), advice(factor, "the focal lengths"), factor > 1
        )
