"""The one scene type that every layout becomes."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fastnerf.config import SceneConfig
from fastnerf.core.cameras import Cameras
from fastnerf.core.errors import UserError
from fastnerf.core.space import INNER, Space
from fastnerf.scenes.capture import Capture, Source, View, cameras_of
from fastnerf.scenes.images import Size, in_threads, reduce_mask, reduced_size


@dataclass(frozen=True, eq=False)
class Split:
    """Views at one downscale. Pixels are decoded when asked for, and not kept."""

    views: Sequence[View]
    downscale: int
    pixel_corners: bool = False

    def __post_init__(self) -> None:
        finest = finest_downscale(self.views)
        if self.downscale < finest:
            raise UserError(
                f"--downscale {self.downscale} needs larger images than the scene has: its largest are "
                f"1/{finest} of the size that the poses describe. Use --downscale {finest} or more."
            )

    def __len__(self) -> int:
        return len(self.views)

    @property
    def names(self) -> list[str]:
        return [view.name for view in self.views]

    @cached_property
    def cameras(self) -> Cameras:
        cameras = cameras_of(self.views).resized(torch.tensor([self._size(i) for i in range(len(self))]))
        if not self.pixel_corners:
            return cameras
        return replace(cameras, intrinsics=cameras.intrinsics + torch.tensor([0, 0, 0.5, 0.5]))

    @property
    def masked(self) -> bool:
        return any(view.mask for view in self.views)

    @property
    def nbytes(self) -> int:
        """The size of what `pixels` gives."""
        return self.cameras.pixel_count * (4 + self.masked)

    def has_image(self, index: int) -> bool:
        return self.views[index].picture is not None

    def image(self, index: int) -> Tensor:  # [H, W, 4] float32, premultiplied
        return torch.from_numpy(self._source(index).floats(self._size(index)))

    def mask(self, index: int) -> Tensor | None:  # [H, W] bool; True where a pixel is to be used
        view = self.views[index]
        if view.mask is None:
            return None
        used = view.mask.largest.nonzero() != view.mask_ignores
        return torch.from_numpy(reduce_mask(used, self._size(index)))

    def pixels(self) -> tuple[Tensor, Tensor | None]:  # [P, 4] uint8 straight RGBA, and [P] bool
        """Every pixel, row by row and view by view, and which to use if there are masks."""
        counts = self.cameras.sizes.prod(dim=1).tolist()
        colours = torch.from_numpy(np.empty((sum(counts), 4), np.uint8))  # NumPy asks for huge pages
        used = torch.ones(sum(counts), dtype=torch.bool) if self.masked else None
        starts = np.cumsum([0, *counts])

        def fill(index: int) -> None:
            span = slice(starts[index], starts[index + 1])
            colours.numpy()[span] = self._source(index).bytes(self._size(index)).reshape(-1, 4)
            if used is not None and (mask := self.mask(index)) is not None:
                used.numpy()[span] = mask.numpy().ravel()

        in_threads(fill, range(len(self)))
        if used is not None and not used.any():
            raise UserError("The masks leave no pixel to use. In a mask_path image, zero means ignore.")
        return colours, used

    def _size(self, index: int) -> Size:
        view = self.views[index]
        return (view.picture.size if view.picture else reduced_size)(view.size, self.downscale)

    def _source(self, index: int) -> Source:
        view = self.views[index]
        if view.picture is None:
            raise UserError(f"The view {view.name} has a pose but no image, so it can only be rendered.")
        return view.picture.source(self.downscale)


@dataclass(frozen=True, eq=False)
class Scene:
    name: str
    layout: str
    space: Space
    splits: dict[str, Split]  # "train", and "val" and "test" where there are any
    has_alpha: bool  # whether training images are transparent where the scene is empty
    points: np.ndarray | None = None  # [N, 3] a sample of the layout's sparse points
    path: Path | None = None  # where it was read from
    settings: SceneConfig = field(default_factory=SceneConfig, repr=False)  # how it was read
    capture: Capture | None = field(default=None, repr=False)  # what was read, to apply other settings to

    @property
    def downscale(self) -> int:
        return self.splits["train"].downscale

    def reduced(self, downscale: int) -> "Scene":
        """The same scene at a downscale, counted from the size that the poses describe."""
        splits = {name: replace(split, downscale=downscale) for name, split in self.splits.items()}
        return replace(self, splits=splits)

    def describe(self) -> str:
        space = self.space
        sizes = self.splits["train"].cameras.sizes.unique(dim=0).tolist()
        size = "{}×{}".format(*sizes[-1]) + (" and other sizes" if len(sizes) > 1 else "")
        views = ", ".join(f"{len(split)} {name}" for name, split in self.splits.items())
        if space.kind == "bounded":
            lower, upper = space.to_scene([space.lower, space.upper])
            bounds = f"box {_point(lower)} to {_point(upper)}, depths {space.near:.3g} to {space.far:.3g}"
        elif space.kind == "forward":
            bounds = f"in NDC from depth {1 / space.scale:.3g} to infinity"
        else:
            bounds = f"centre {_point(space.centre)}, up {_point(space.up)}, "
            bounds += f"contracted beyond {INNER / space.scale:.3g}, depths from {space.near:.3g}"
        return (
            f"{self.name}: {self.layout} layout, {views} views of {size} (downscale {self.downscale})\n"
            f"Space: {space.kind}, {bounds}"
        )


def finest_downscale(views: Sequence[View]) -> int:
    return max((view.picture.finest for view in views if view.picture), default=1)


def _point(values: Sequence[float]) -> str:
    return "(" + ", ".join(f"{round(value, 4) + 0:.10g}" for value in values) + ")"
