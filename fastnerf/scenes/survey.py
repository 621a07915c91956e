"""Checking a capture's cameras against its pictures, and measuring its depths, in about a second."""

import logging
from dataclasses import replace

import numpy as np

from fastnerf.core.cameras import evenly_spaced
from fastnerf.scenes.capture import Capture, View, some
from fastnerf.scenes.images import Photo
from fastnerf.scenes.misreadings import check_reading
from fastnerf.scenes.stereo import match
from fastnerf.scenes.strays import find_strays
from fastnerf.scenes.thumbnails import Pinholes, Thumbnails

log = logging.getLogger(__name__)
REFERENCES, PATCHES = 8, 48


def survey_thumbnails(views: list[View]) -> Thumbnails | None:
    """None if there is too little to match: a patch needs two neighbours, and a picture room for patches."""
    if len(views) < 3 or not isinstance(views[0].picture, Photo):  # traced views need no check
        return None
    thumbnails = Thumbnails(views)
    return thumbnails if min(thumbnails.size) >= 28 else None


def surveyed(capture: Capture, thumbnails: Thumbnails) -> Capture:
    """The capture without its stray cameras, and with points and depths if its layout gave none."""
    views = capture.splits["train"]
    cameras, references = Pinholes.of(views), evenly_spaced(len(views), REFERENCES)
    matches = match(cameras, thumbnails, references, PATCHES)
    check_reading(cameras, thumbnails, references, matches, capture.layout)
    if strays := find_strays(cameras, thumbnails, references, matches):
        log.warning(
            "Leaving out %s: the camera does not fit the image and those around it. "
            "--no-check-cameras keeps every view.",
            some([views[index].name for index in strays], 10),
        )
        kept = [view for index, view in enumerate(views) if index not in strays]
        capture = replace(capture, splits=capture.splits | {"train": kept})
    if capture.depths is not None or not matches.reliable:
        return capture
    located = matches.located & ~np.isin(references, strays)[:, None]
    # A false match may lie at any depth, so the extremes are not trusted.
    depths = [np.percentile(row[use], [5, 95]) for row, use in zip(matches.depths, located) if use.sum() >= 5]
    if not depths:
        return capture
    points = matches.points[located] if capture.points is None else capture.points
    return replace(capture, points=points, depths=np.array(depths) * [0.8, 1.25], sampled=True)
