"""Folders of masks: pairing them with the images, and telling what they mean.

Zero marks either pixels to ignore, or the empty space around an object.
"""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageChops

from fastnerf.config import SceneConfig
from fastnerf.core.cameras import evenly_spaced
from fastnerf.core.errors import UserError
from fastnerf.scenes.capture import WHITE, Capture, View, cameras_of, some
from fastnerf.scenes.images import Folders, Header, ImageFile, Photo, Size

log = logging.getLogger(__name__)
FOLDERS = ("masks", "mask")
SAMPLES, SIDE = 8, 64  # masks, and pixels along them, that are enough to tell what they mean
MEANINGS = {
    "object": "they outline an object, and all else is empty space (--mask-meaning ignore leaves it unknown)",
    "ignore": "their zero pixels are ignored (--mask-meaning object makes those empty space)",
}


@dataclass(frozen=True, eq=False)
class Cutout(ImageFile):
    """An image with its mask for alpha."""

    image: ImageFile
    mask: ImageFile

    @cached_property
    def header(self) -> Header:
        return self.image.header

    @property
    def parts(self) -> list[ImageFile]:
        return [self.image, self.mask]

    def thumbnail(self, size: Size) -> np.ndarray:
        return (self.image.thumbnail(size) * (np.asarray(self.mask.matte(size))[..., None] / 255)).astype(
            np.uint8
        )

    @contextmanager
    def _open(self) -> Iterator[Image.Image]:
        image = Image.fromarray(self.image.bytes(self.header.size)).copy()
        image.putalpha(ImageChops.darker(image.getchannel("A"), self.mask.matte(image.size)))
        yield image


def masked(capture: Capture, config: SceneConfig) -> Capture:
    """The capture with the masks of its folder, or of `--masks`, attached or turned into alpha."""
    views = [view for split in capture.splits.values() for view in split if isinstance(view.picture, Photo)]
    meaning, found = config.mask_meaning, {}
    listed = any(view.mask for view in views)
    if meaning != "listed" and capture.root and (config.masks or not listed):
        paths = [view.photo.largest.path for view in views]
        masks = find_masks(paths, capture.root, config.masks, len(capture.splits["train"]))
        found = {
            view: replace(view, mask=mask, mask_ignores=False) for view, mask in zip(views, masks) if mask
        }
    for view in found.values():
        assert view.mask
        check_shape(view.mask.largest, view.photo.largest)
    if not found and meaning != "object":
        return capture
    splits = {name: [found.get(view, view) for view in split] for name, split in capture.splits.items()}
    marked = [view for view in splits["train"] if view.mask and not view.mask_ignores]
    if meaning is None:
        meaning = "object" if 2 * len(marked) > len(splits["train"]) and _outline_object(marked) else "ignore"
    if meaning == "object" and not marked:
        raise UserError("--mask-meaning object needs masks: a masks/ folder beside the images, or --masks.")
    if found:
        folders = sorted({view.mask.largest.path.parent for view in found.values() if view.mask})
        log.warning("Using %d masks from %s: %s.", len(found), some(folders), MEANINGS[meaning])
    if meaning != "object":
        return replace(capture, splits=splits)
    splits = {name: list(map(_cut_out, split)) for name, split in splits.items()}
    if bare := [view.name for view in splits["train"] if not view.picture]:
        log.warning("Leaving out %s, which no mask outlines.", some(bare, 10))
    splits["train"] = [view for view in splits["train"] if view.picture]
    return replace(capture, splits=splits, background=WHITE)


def find_masks(images: Sequence[Path], root: Path, named: str | None, first: int = 0) -> list[Photo | None]:
    """Each image's mask, in the `named` folder or else in one beside the images.

    A mask that several images could claim goes to none, unless just one of those is among the `first`.
    """
    if named and not Path(named).is_dir():
        raise UserError(f"--masks {named} is not a folder.")
    around = {parent for image in images for parent in image.parents if root in (parent, *parent.parents)}
    places = [parent / name for parent in sorted(around | {root}, reverse=True) for name in FOLDERS]
    places = ([Path(named)] if named else []) + [place for place in places if place.is_dir()]
    if not places:
        return []
    folders = {place: Folders(place.parent) for place in places}

    def search(image: Path) -> Photo | None:
        parts = image.relative_to(root).parts if root in image.parents else image.parts[-2:]
        for place in places:
            if named == str(place) or place.parent in (root, *image.parents):
                for path in (place.joinpath(*parts[start:]) for start in range(len(parts))):
                    for name in (path.name, f"{path.stem}_mask", f"mask_{path.stem}"):
                        mask = folders[place].find(path.with_name(name))
                        if mask and mask.largest.path != image:
                            return mask
        return None

    masks = [search(image) for image in images]
    pairs = [(mask and mask.largest.path, image) for mask, image in zip(masks, images)]
    claims, early = (Counter(mask for mask, _ in set(part)) for part in (pairs, pairs[:first]))
    masks = [
        mask if claims[path] == 1 or (index < first and early[path] == 1) else None
        for index, (mask, (path, _)) in enumerate(zip(masks, pairs))
    ]
    if not any(masks):
        text = (
            f"No file in {some(places)} is named after one of the images, "
            f"as {images[0].stem}.png or {images[0].name}.png would be."
        )
        if named:
            raise UserError(text)
        log.warning("%s Using no masks.", text)
    return masks


def check_shape(mask: ImageFile, image: ImageFile) -> None:
    """A mask may have any resolution."""
    (width, height), (across, down) = mask.header.size, image.header.size
    if abs(width * down - height * across) > max(width + height, across + down):
        raise UserError(
            f"The mask {mask.path} is {width}×{height}, but its image {image.path} is {across}×{down}, as "
            "stored. Give them the same shape."
        )


def _outline_object(views: list[View]) -> bool:
    """Whether the masks are islands, all around one place in the scene."""
    views = [views[index] for index in evenly_spaced(len(views), SAMPLES)]
    masks = np.stack([np.asarray(view.mask.largest.matte((SIDE, SIDE))) > 127 for view in views if view.mask])
    border = np.concatenate([masks[:, 0], masks[:, -1], masks[:, :, 0], masks[:, :, -1]]).mean()
    # A fisheye's circle or a frame's margin is an island too, but a large one that never changes.
    fixed = masks.mean() > 0.45 and (masks == masks[0]).mean() > 0.99
    if border > 0.3 or fixed or not masks.any(axis=(1, 2)).all():
        return False
    middles = np.array([np.argwhere(mask).mean(axis=0)[::-1] + 0.5 for mask in masks]) / SIDE
    cameras = cameras_of(views)
    origins, directions = (
        x.numpy() for x in cameras.rays(torch.arange(len(views)), torch.tensor(middles) * cameras.sizes)
    )
    origins, directions = (
        origins - origins.mean(axis=0),
        directions / np.linalg.norm(directions, axis=1, keepdims=True),
    )
    across = np.eye(3) - directions[:, :, None] * directions[:, None]
    offsets = (
        np.linalg.lstsq(across.sum(axis=0), np.einsum("vij,vj->i", across, origins), rcond=None)[0] - origins
    )
    misses = np.linalg.norm(np.cross(offsets, directions), axis=1)
    radii = np.sqrt(
        masks.mean(axis=(1, 2)) / np.pi * (cameras.sizes / cameras.intrinsics[:, :2]).prod(dim=1).numpy()
    )
    return bool(np.mean(misses < radii * (offsets * directions).sum(axis=1)) > 0.8)


def _cut_out(view: View) -> View:
    if view.picture is None or view.mask is None or view.mask_ignores:
        return replace(view, picture=None)
    mask = view.mask
    copies = {k: Cutout(file.path, file, mask.source(k)) for k, file in view.photo.copies.items()}
    return replace(view, picture=Photo(dict(copies)), mask=None)
