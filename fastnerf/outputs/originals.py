"""Keeping outputs off the photos and videos that scenes are made from."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from fastnerf.config import SceneConfig
from fastnerf.core.errors import UserError
from fastnerf.core.progress import muted
from fastnerf.scenes import sfm
from fastnerf.scenes.images import Photo, is_image
from fastnerf.scenes.layouts import read_capture
from fastnerf.scenes.masks import masked

DEPTH = 3  # folders between a scene's root and a photo, as in SCENE/images/left/0.png


def check_not_original(flag: str, target: Path, scene: Path | None) -> None:
    """Refuse a target that `scene` was made from, or that is a photo or mask of a scene that it lies in."""
    if target.is_file() and (_was_posed(target, scene) or _is_listed(target, scene)):
        raise UserError(f"{flag} would replace {target}, which a scene is made from. Give another name.")


def _was_posed(target: Path, scene: Path | None) -> bool:
    """`fit` copies plain photos or a video's frames to a folder that is named for them."""
    sources = target.absolute().parents[:2] if is_image(target) else [target]
    return scene is not None and any(sfm.fingerprint(source) == scene.name for source in sources)


def _is_listed(target: Path, scene: Path | None) -> bool:
    roots = {*target.absolute().parents[:DEPTH], *([scene.absolute()] if scene else [])}
    return is_image(target) and any(target.samefile(file) for root in roots for file in _images(root))


def _images(root: Path) -> Iterator[Path]:
    """The image files of the scene at `root`, at every size; none if there is no scene."""
    views = []
    with muted(), suppress(UserError, OSError):
        capture = read_capture(root)
        with suppress(UserError):  # a mask that does not fit is no reason to leave the photos unguarded
            capture = masked(capture, SceneConfig(mask_meaning="ignore"))
        views = [view for split in capture.splits.values() for view in split]
    for view in views:
        for photo in (view.picture, view.mask):
            if isinstance(photo, Photo):
                yield from (copy.path for copy in photo.copies.values())
