"""A scene from arrays in memory."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from fastnerf.config import SceneConfig
from fastnerf.core.errors import UserError
from fastnerf.scenes.capture import Capture, View, checked_pose
from fastnerf.scenes.depths import MILLIMETRES, check_turn
from fastnerf.scenes.images import ImageFile, Photo, Size
from fastnerf.scenes.loading import build_scene
from fastnerf.scenes.scene import Scene


@dataclass(frozen=True, eq=False)
class ImageArray(ImageFile):
    """Pixels that stand in for a file."""

    pixels: np.ndarray  # [H, W], [H, W, 3] or [H, W, 4] uint8; or a depth map, [H, W] float32

    @contextmanager
    def _open(self) -> Iterator[Image.Image]:
        yield Image.fromarray(self.pixels)


def scene_from_arrays(
    images: Any,
    poses: Any,
    intrinsics: Any,
    *,
    masks: Any = None,
    depths: Any = None,
    test: Sequence[int] | None = None,
    name: str = "arrays",
    **settings: Any,
) -> Scene:
    """A scene of V views, from arrays, tensors or lists of them. The pixels are copied.

    Args:
        images: [V, H, W], [V, H, W, 3] or [V, H, W, 4] with straight alpha; uint8, or floats from 0 to 1.
        poses: [V, 4, 4] or [V, 3, 4], camera to world, with axes right, up and backward.
        intrinsics: In pixels: a focal length, (fx, fy, cx, cy) or a 3×3 matrix; or V of the last two.
        masks: [V, H, W], zero where a pixel is to be ignored.
        depths: [V, h, w] of any size: floats along the optical axis, in the poses' units, and zero where
            unknown. In a list, None stands for a view that has none.
        test: The indices of the held-out views. By default, every eighth.
        name: What messages and run folders call the scene.
        settings: The fields of `SceneConfig`.
    """
    if unknown := settings.keys() - SceneConfig.__dataclass_fields__.keys():
        raise UserError(f"A scene has no setting {min(unknown)!r}.")
    config = SceneConfig(**settings)
    given = {"images": images, "poses": poses}
    given |= {key: value for key, value in {"masks": masks, "depths": depths}.items() if value is not None}
    counts = {key: len(value) if hasattr(value, "__len__") else 0 for key, value in given.items()}
    if len(set(counts.values())) > 1 or not (count := counts["images"]):
        raise UserError(f"Give one of each for every view, and at least one view. The counts are {counts}.")
    views = []
    for index, camera in enumerate(_per_view(intrinsics, count)):
        label = f"{index:0{len(str(count))}}"  # sorts as the indices do
        pixels = _bytes(images[index], f"images[{index}]")
        size = pixels.shape[1], pixels.shape[0]
        used = None if masks is None else _array(masks[index], f"masks[{index}]") != 0
        if used is not None and used.shape != pixels.shape[:2]:
            raise UserError(f"masks[{index}] has shape {used.shape}, but its image {pixels.shape[:2]}.")
        fx, fy, cx, cy = camera if len(camera) == 4 else (*camera, *camera, size[0] / 2, size[1] / 2)
        views.append(
            View(
                label,
                checked_pose(_array(poses[index], f"poses[{index}]"), f"poses[{index}]"),
                (fx, fy, cx, cy),
                size,
                _photo(label, pixels),
                mask=None if used is None else _photo(label, used * np.uint8(255)),
                depth=None if depths is None else _depth(depths[index], size, f"depths[{index}]"),
            )
        )
    if test is None:
        return build_scene(name, Capture("arrays", {"train": views}), config)
    held_out = _array(test, "test")
    if held_out.ndim != 1 or held_out.dtype == bool or not np.isin(held_out, range(count)).all():
        raise UserError(f"test must list indices from 0 to {count - 1}, not {test!r:.80}.")
    splits = {
        "train": [view for index, view in enumerate(views) if index not in held_out],
        "test": [views[int(index)] for index in held_out],
    }
    return build_scene(name, Capture("arrays", splits), replace(config, train_all=True))


def _photo(label: str, pixels: np.ndarray) -> Photo:
    return Photo({1: ImageArray(Path(label), pixels)})


def _depth(depth: Any, size: Size, where: str) -> ImageArray | None:
    if depth is None:
        return None
    values = _array(depth, where)
    if values.dtype.kind != "f" or values.ndim < 2 or values.shape[2:] not in ((), (1,)) or not values.size:
        raise UserError(
            f"{where} must be [height, width] floats in the poses' units, so divide a sensor's millimetres "
            f"by 1000. It is {values.dtype} of shape {values.shape}."
        )
    values = values.reshape(values.shape[:2]).astype(np.float32)
    check_turn(values, size, where)
    return ImageArray(Path(where), values * MILLIMETRES)


def _array(value: Any, where: str) -> np.ndarray:
    if isinstance(value, torch.Tensor):
        value = (value.double() if value.is_floating_point() else value).detach().cpu().numpy()
    try:
        array = np.asarray(value)
    except (ValueError, RuntimeError) as error:
        raise UserError(f"{where} is not an array: {error}") from error
    if array.dtype.kind not in "biuf":
        raise UserError(f"{where} must be an array of numbers, not {value!r:.80}.")
    return array


def _bytes(image: Any, where: str) -> np.ndarray:
    pixels = _array(image, where)
    if pixels.ndim not in (2, 3) or pixels.shape[2:] not in ((), (1,), (3,), (4,)) or not pixels.size:
        raise UserError(f"{where} must be [height, width, 3 or 4], or grey, not of shape {pixels.shape}.")
    pixels = pixels[..., 0] if pixels.shape[2:] == (1,) else pixels
    if pixels.dtype == np.uint8:
        return pixels.copy()
    # Resampling and compositing overshoot a little.
    if pixels.dtype.kind != "f" or not -0.25 < pixels.min() <= pixels.max() < 1.25:
        raise UserError(
            f"{where} must be uint8, or floats from 0 to 1. "
            f"It is {pixels.dtype} from {pixels.min():g} to {pixels.max():g}."
        )
    return (pixels.clip(0, 1) * 255).round().astype(np.uint8)


def _per_view(intrinsics: Any, count: int) -> list[list[float]]:
    """For each view, its focal length alone or fx, fy, cx and cy."""
    table = _array(intrinsics, "intrinsics").astype(np.float64)
    shape = table.shape
    if shape[-2:] == (3, 3) and not table[..., [0, 1, 2, 2], [1, 0, 0, 1]].any():
        table = table[..., [0, 1, 0, 1], [0, 1, 2, 2]]
    if table.shape not in ((), (4,), (count, 4)):
        raise UserError(
            "intrinsics must be a focal length, (fx, fy, cx, cy) or [[fx, 0, cx], [0, fy, cy], [0, 0, 1]], "
            f"or one of the last two for each of the {count} views. Its shape is {shape}."
        )
    table = np.broadcast_to(table, (count, 4 if table.ndim else 1))
    if not (np.isfinite(table).all() and (table[:, :2] > 0).all()):
        raise UserError("intrinsics must be finite, and focal lengths positive.")
    return table.tolist()
