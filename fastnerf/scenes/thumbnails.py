"""Small pinhole copies of a scene's photos, all of one size, and the projections into them.

A place in a thumbnail runs from -1 to 1, right and down, as `grid_sample` takes it.
"""

from collections.abc import Collection, Sequence
from copy import copy
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fastnerf.scenes.capture import View
from fastnerf.scenes.images import ImageFile, in_threads

PIXELS = 96 * 96


class Thumbnails:
    """Decodes each view when it is first asked for."""

    def __init__(self, views: Sequence[View]) -> None:
        self.views = views
        full = np.median([view.photo.largest.header.size for view in views], axis=0)
        width, height = np.ceil(full * min(1, np.sqrt(PIXELS / full.prod()))).astype(int).tolist()
        self.size = width, height
        self.pixel = 2 / torch.tensor(self.size)  # [2] a pixel's width and height, as places
        self._decoded: dict[View, Tensor] = {}

    def __getitem__(self, indices: Sequence[int]) -> Tensor:  # [V, 4, H, W] premultiplied
        new = [index for index in sorted(set(indices)) if self.views[index] not in self._decoded]
        self._decoded |= zip((self.views[index] for index in new), in_threads(self._decode, new))
        return torch.stack([self._decoded[self.views[index]] for index in indices])

    def without(self, views: Collection[View]) -> "Thumbnails":
        rest = copy(self)
        rest.views = [view for view in self.views if view not in views]
        return rest

    def places(self) -> Tensor:  # [H, W, 2] of the pixels' centres
        axes = [(torch.arange(side) + 0.5) * 2 / side - 1 for side in self.size]
        return torch.stack(torch.meshgrid(*axes, indexing="xy"), dim=2)

    def effort(self, index: int) -> float:
        """What decoding a view costs, in pixels of a PNG."""
        file = self._file(index)
        return float(np.prod(file.header.size)) / (8 if file.path.suffix.lower() in (".jpg", ".jpeg") else 1)

    def _file(self, index: int) -> ImageFile:
        copies = self.views[index].photo.copies
        enough = [k for k in copies if self.views[index].size[0] >= k * self.size[0]]
        return copies[max(enough, default=min(copies))]

    def _decode(self, index: int) -> Tensor:
        view = self.views[index]
        image = torch.tensor(self._file(index).thumbnail(self.size)).permute(2, 0, 1) / 255
        if not any(view.lens):
            return image
        return sample(image[None], distort(self.places(), view)[None])[0]


@dataclass(frozen=True, eq=False)
class Pinholes:
    """Cameras as they see their thumbnails."""

    poses: np.ndarray  # [V, 3, 4]
    focals: np.ndarray  # [V, 2] as places
    centres: np.ndarray  # [V, 2] principal points, as places

    @classmethod
    def of(cls, views: Sequence[View]) -> "Pinholes":
        focals, centres = np.stack([_normalised(view) for view in views], axis=1)
        return cls(np.stack([view.pose for view in views]), focals, centres)

    def __len__(self) -> int:
        return len(self.poses)

    def __getitem__(self, indices: Sequence[int] | np.ndarray) -> "Pinholes":
        return Pinholes(self.poses[indices], self.focals[indices], self.centres[indices])

    @property
    def positions(self) -> np.ndarray:  # [V, 3]
        return self.poses[..., 3]

    @property
    def matrices(self) -> np.ndarray:  # [V, 3, 3]
        """From an offset in the scene to its place times its depth, and its depth."""
        right, up, backward = np.moveaxis(self.poses[..., :3], -1, 0)
        planar = np.stack([right, -up], axis=1) * self.focals[..., None]
        return np.concatenate(
            [planar - self.centres[..., None] * backward[:, None], -backward[:, None]], axis=1
        )

    @property
    def middle_rays(self) -> np.ndarray:  # [V, 3] of unit length
        rays = np.linalg.inv(self.matrices)[..., 2]
        return rays / np.linalg.norm(rays, axis=1, keepdims=True)

    def apart(self, views: Sequence[int]) -> np.ndarray:  # [len(views), V]
        """How differently cameras stand and look: by distance in units of their spread, and by angle."""
        positions, axes = self.positions, self.poses[..., 2]
        spread = np.median(np.linalg.norm(positions - np.median(positions, axis=0), axis=1)) or 1
        distances = np.linalg.norm(positions - positions[views, None], axis=2) / spread
        return distances + 2 * np.linalg.norm(axes - axes[views, None], axis=2)

    def project(self, points: np.ndarray) -> tuple[Tensor, Tensor]:  # [N, 3] -> [V, N, 2], [V, N]
        """Where points land in each thumbnail, and whether that is inside it."""
        homogeneous = torch.from_numpy((points - self.positions[:, None]) @ self.matrices.transpose(0, 2, 1))
        places = (homogeneous[..., :2] / homogeneous[..., 2:].clamp(min=1e-30)).clamp(-2, 2).float()
        return places, (homogeneous[..., 2] > 0) & (places.abs().amax(dim=2) < 1)

    def directions(self, places: Tensor) -> np.ndarray:  # [V, N, 2] -> [V, N, 3], one unit of depth long
        return F.pad(places, (0, 1), value=1).numpy() @ np.linalg.inv(self.matrices).transpose(0, 2, 1)


def sample(images: Tensor, places: Tensor) -> Tensor:  # [V, C, H, W], [V, ..., 2] -> [V, C, ...]
    values = F.grid_sample(images, places.reshape(len(places), 1, -1, 2), "bilinear", "border", False)
    return values.view(*images.shape[:2], *places.shape[1:-1])


def _normalised(view: View) -> np.ndarray:  # [2, 2] the focal lengths and the principal point
    return 2 * np.reshape(view.intrinsics, (2, 2)) / view.size - [[0], [1]]


def distort(places: Tensor, view: View) -> Tensor:  # [..., 2]
    """From places in a view's thumbnail to those in its photo."""
    focal, centre = torch.tensor(_normalised(view), dtype=torch.float32)
    ideal, lens = (places - centre) / focal, view.lens
    if lens.fisheye:
        radius = ideal.norm(dim=-1, keepdim=True).clamp(min=1e-9)
        ideal = ideal * radius.atan() / radius
    s, tangential = ideal.square().sum(dim=-1, keepdim=True), torch.tensor([lens.p2, lens.p1]).float()
    above, below = (1 + sum(k * s ** (i + 1) for i, k in enumerate(ks)) for ks in (lens[:4], lens[4:7]))
    observed = ideal * (above / below + 2 * (ideal * tangential).sum(dim=-1, keepdim=True)) + tangential * s
    return observed.nan_to_num() * focal + centre
