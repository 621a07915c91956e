"""What lies behind the subject, judged from a few training images."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastnerf.core.cameras import evenly_spaced
from fastnerf.core.space import Vector
from fastnerf.scenes.capture import BLACK, WHITE, View

SAMPLES = 3
SIDE = 64  # pixels that are enough to tell


class Backdrop(NamedTuple):
    transparent: bool  # an alpha channel that is opaque throughout does not count
    colour: Vector | None  # the one colour of the borders, if they have one
    nearest: Vector  # white or black, whichever the borders are closer to
    mean: Vector  # of the whole images


def find_backdrop(views: Sequence[View]) -> Backdrop:
    images = []
    for index in evenly_spaced(len(views), SAMPLES):
        view = views[index]
        assert view.picture is not None
        downscale = (
            view.picture.finest * 2 ** max(min(view.size) // view.picture.finest // SIDE, 1).bit_length() // 2
        )
        images.append(view.picture.source(downscale).bytes(view.picture.size(view.size, downscale)))
    border = np.concatenate([edge for x in images for edge in (x[0], x[-1], x[:, 0], x[:, -1])])[:, :3] / 255
    median = np.median(border, axis=0)
    nearest = WHITE if median.mean() > 0.5 else BLACK
    colour = nearest if np.abs(median - nearest).max() < 0.01 else tuple(median.tolist())
    plain = np.mean(np.abs(border - median).max(axis=1) < 0.01) > 0.75
    transparent = np.mean([np.mean(image[..., 3] < 250) for image in images]) > 0.01
    red, green, blue = np.mean([x[..., :3].mean(axis=(0, 1)) / 255 for x in images], axis=0).round(3).tolist()
    return Backdrop(bool(transparent), colour if plain else None, nearest, (red, green, blue))
