"""Knowing a scene by its content: a digest of each image and depth map, and the cameras."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from fastnerf.core.cameras import Cameras
from fastnerf.core.errors import UserError
from fastnerf.scenes import Scene, Split
from fastnerf.scenes.arrays import ImageArray
from fastnerf.scenes.capture import View, some
from fastnerf.scenes.images import ImageFile, Photo, photo_names
from fastnerf.scenes.layouts import plain_photos

Digests = dict[str, str]  # by the name of a view or file
UNPOSED = "unposed"  # beside the splits: the photos or video that `fit` found poses for
DEPTHS = "depths"  # likewise: the training views' depth maps, in a run that would train on any


def of_scene(scene: Scene) -> dict[str, Digests]:
    """By split. The built-in scene has none."""
    return {name: digests for name, split in scene.splits.items() if (digests := _of_split(split))}


def of_depths(scene: Scene) -> Digests:
    return _of_views([view for view in scene.splits["train"].views if view.depth], lambda view: [view.depth])


def of_unposed(source: Path) -> Digests:
    if source.is_file():
        return {"the video": _digest([source])}
    photos = plain_photos(source)
    return {name: _digest([path]) for name, path in zip(photo_names(photos), photos)}


def combined(digests: Digests) -> str:
    return _digest(digest.encode() for digest in digests.values())


def difference(
    scene: Scene, cameras: dict[str, Cameras], images: dict[str, Digests], split: str
) -> str | None:
    """How a scene departs from a run's record of it, in its training views or in `split`."""
    present = {view.name for part in scene.splits.values() for view in part.views if view.picture}
    # Losing one photo can move others between the splits, so it is looked for in all of them.
    lost = sorted({view for name in images.keys() - {UNPOSED} for view in images[name]} - present)
    for name in dict.fromkeys(["train", split]):
        stored = images.get(name, {})
        found = _of_split(scene.splits[name]) if stored and name in scene.splits else {}
        # More views may be held out than before.
        if not (found == stored or (name != "train" and found.items() >= stored.items())):
            return change(stored, found, lost)
        comparable = name in cameras and (name == "train" or (stored and list(found) == list(stored)))
        if comparable and not same_cameras(scene.splits[name].cameras, cameras[name]):
            return f"it has other cameras for its {name} views"
    return None


def depth_difference(scene: Scene, images: dict[str, Digests]) -> str | None:
    """Only training reads depth maps. A run that has no record of them takes whatever it finds."""
    if DEPTHS not in images:
        return None
    stored, found = images[DEPTHS], of_depths(scene)
    if views := sorted({name for name, _ in stored.items() ^ found.items()}):
        return f"the depth maps of {some(views)} were changed, added or removed"
    return None


def change(stored: Digests, found: Digests, lost: list[str]) -> str:
    """Between records that differ. `lost` names the images that are gone."""
    edited = [name for name in stored if found.get(name, stored[name]) != stored[name]]
    if len(edited) > 1 and not stored.items() & found.items():
        return "it has other images"
    if edited:
        return f"{some(edited)} changed"
    if lost:
        return f"it lacks {some([name for name in lost if name in stored] or lost)}"
    return f"it differs in the views {some(sorted(stored.keys() ^ found.keys()))}"


def same_cameras(a: Cameras, b: Cameras) -> bool:
    """Up to rounding. Positions are judged against the cameras' spread, however far away their origin is."""
    first, second = a.tensors(), b.tensors()
    if {k: x.shape for k, x in first.items()} != {k: x.shape for k, x in second.items()}:
        return False
    here, there = first["poses"][..., 3], second["poses"][..., 3]
    tolerance = 1e-5 * float((here - here.mean(dim=0)).abs().max()) + 1e-12 * float(here.abs().max()) + 1e-9
    alike = all(torch.allclose(first[k].double(), second[k].double(), rtol=1e-5, atol=1e-6) for k in first)
    return alike and torch.allclose(here, there, rtol=0, atol=tolerance)


def _of_split(split: Split) -> Digests:
    return _of_views(
        [view for view in split.views if isinstance(view.picture, Photo)],
        lambda view: [*view.photo.source(split.downscale).parts, view.mask.largest if view.mask else None],
    )


def _of_views(views: list[View], files: Callable[[View], Sequence[ImageFile | None]]) -> Digests:
    def of_view(view: View) -> str:
        return _digest(x.pixels.tobytes() if isinstance(x, ImageArray) else x.path for x in files(view) if x)

    with ThreadPoolExecutor() as pool:
        return dict(zip((view.name for view in views), pool.map(of_view, views)))


def _digest(contents: Iterable[Path | bytes]) -> str:
    total = hashlib.sha256()
    for content in contents:
        if isinstance(content, bytes):
            total.update(content)
            continue
        try:
            with content.open("rb") as file:
                hashlib.file_digest(file, lambda: total)
        except OSError as error:
            raise UserError(f"Cannot read {content}: {error.strerror}") from error
    return total.hexdigest()[:16]
