"""A finished DIVeR field, as it is stored and drawn. A composed scene has several."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from fastnerf.core.backend import Backend
from fastnerf.core.space import Rays, Space
from fastnerf.models.diver.grid import Grid
from fastnerf.models.diver.warp import UNWARPED, Warp, advanced
from fastnerf_kernels.diver import voxels_torch
from fastnerf_kernels.diver.contraction_torch import ARM
from fastnerf_kernels.diver.decoder_torch import (
    FEATURES,
    SHAPES,
    fold_features,
    optical_depth,
    raw_density,
    trunk,
)
from fastnerf_kernels.diver.voxels_torch import Hits, Query

STOP = 0.002  # share of its light at which a drawn ray ends: half a level of an 8-bit picture
MEAN_CHORD = 2 / 3  # of a unit cube
MERGED_RAYS = 16384  # a GPU reserves room for every hit that they could make


def compact(features: Tensor, quantize: bool) -> Tensor:
    """Features as bytes, if they lie in ±1, or else as halves."""
    return (127.5 * (features + 1)).round().byte() if quantize else features.half()


@dataclass(frozen=True, eq=False)
class Part:
    grid: Grid
    features: Tensor  # [P, 32] from `compact`
    decoder: Tensor  # packed
    placement: Tensor | None  # [3, 4] float32 similarity from the model's coordinates to the warp's
    random: bool  # whether it was trained with the random integrator
    backend: Backend
    warp: Warp = UNWARPED
    smooth: bool = False  # see `optical_depth`

    def values(self) -> Tensor:  # [P, 32] float32
        return self.features / 127.5 - 1 if self.features.dtype == torch.uint8 else self.features.float()

    @cached_property
    def _folded(self) -> tuple[Tensor, Tensor]:
        """Features and decoder, ready to draw."""
        dtype = torch.float16 if self.backend.fused else torch.float32
        return fold_features(self.values(), self.decoder).to(dtype), self.decoder.to(dtype)

    def local(self, points: Tensor) -> Tensor:  # [N, 3] in the model's coordinates -> in the grid's
        if self.placement is not None:
            points = points @ self.placement[:, :3].T + self.placement[:, 3]
        return self.warp.points(points)

    def points(self, positions: Tensor) -> Tensor:  # [N, 3] in voxels -> in the model's coordinates
        points = self.warp.undo(self.grid.points(positions))
        if self.placement is None:
            return points
        return (points - self.placement[:, 3]) @ self.placement[:, :3].inverse().T

    def only(self, kept: Tensor) -> "Part":  # [V] bool, not all false
        vertices = self.grid.voxels.corners[kept].unique()  # they stay sorted by position
        return replace(
            self, grid=Grid(self.grid.positions[kept], self.grid.frame), features=self.features[vertices]
        )

    def without_ndc(self, space: Space) -> "Part":
        """The same field, for rays that have not been through the space's NDC.

        NDC is, but for scale, what contraction does beyond one face of the cube. So the grid moves there.
        """
        if space.kind != "forward":
            return self
        (x, y, z), frame = self.warp.stretch, self.grid.frame
        shrink = 1 / max(float(self.grid.points(self.grid.vertices)[:, :2].abs().max()), -2 * z / ARM)
        depth = ARM / (-2 * z * shrink)
        frame = torch.cat([shrink * frame[:3], frame[3:] / shrink])
        frame[2] -= shrink * z + 1 + ARM
        warp = Warp((shrink * depth * x * space.ndc[0], shrink * depth * y * space.ndc[1], depth), True)
        return replace(self, grid=Grid(self.grid.positions, frame), warp=warp)

    def query(self, rays: Rays) -> Query:
        """Directions are scaled with the grid, so `t` is unchanged."""
        if self.placement is not None:
            directions = rays.directions @ self.placement[:, :3].T
            origins = rays.origins @ self.placement[:, :3].T + self.placement[:, 3]
            rays = Rays(origins, directions, F.normalize(directions, dim=1))
        # Noise that a ray's own direction seeds makes a picture repeatable, however it is cut into chunks.
        jitter = (rays.views.view(torch.int32).sum(dim=1) % 4093) / 4093 if self.random else None
        field = self.grid.voxels, *self._folded
        rays, contracted = self.warp.rays(rays), self.warp.contracted
        return Query(
            *field, *rays, self.backend.dtype, STOP, jitter, contracted=contracted, smooth=self.smooth
        )

    def density(self, points: Tensor) -> Tensor:  # [N, 3] -> [N]
        """A hit's optical depth may ignore its length, so it is that of the mean chord, spread over it."""
        frame = self.grid.frame
        points = (self.local(points) - frame[:3]) * frame[3]
        voxel = self.grid.find(points.floor().int())
        inside = voxel >= 0
        features = self.grid.interpolate(self._folded[0], voxel[inside], points[inside] % 1).float()
        raw_tau = raw_density(trunk(features, self.decoder, folded=True), self.decoder)
        tau = optical_depth(raw_tau, MEAN_CHORD, self.smooth)
        scale = frame[3] if self.placement is None else frame[3] * self.placement[0, :3].norm()
        scale = scale * abs(self.warp.stretch[2])
        return torch.zeros_like(points[:, 0]).masked_scatter_(inside, tau * scale / MEAN_CHORD)


def pack(parts: list[Part]) -> dict[str, Tensor]:
    """The tensors of a model file."""
    tensors: dict[str, Tensor] = {}
    for index, part in enumerate(parts):
        own = {
            "voxels": part.grid.positions.short(),
            "frame": part.grid.frame,
            "features": part.features,
            "decoder": part.decoder,
            "placement": part.placement,
            "random": torch.tensor(part.random),
            "smooth": torch.tensor(part.smooth),
        }
        if part.warp != UNWARPED:
            own["stretch"] = torch.tensor(part.warp.stretch, dtype=torch.float64)
            own["contracted"] = torch.tensor(part.warp.contracted)
        tensors |= {f"{index}.{name}": tensor for name, tensor in own.items() if tensor is not None}
    return tensors


def unpack(tensors: dict[str, Tensor], backend: Backend) -> list[Part]:
    tensors, parts = {name: tensor.to(backend.device) for name, tensor in tensors.items()}, []
    for index in range(1 + max(int(name.partition(".")[0]) for name in tensors)):
        voxels, frame, features, decoder, random = (
            tensors[f"{index}.{name}"] for name in ("voxels", "frame", "features", "decoder", "random")
        )
        grid = Grid(voxels, frame)
        if features.shape != (len(grid.vertices), FEATURES) or decoder.shape not in SHAPES:
            raise ValueError(
                f"part {index} has tensors of the wrong shape"
            )  # a kernel would read past their ends
        placement, warp = tensors.get(f"{index}.placement"), UNWARPED
        if f"{index}.stretch" in tensors:
            x, y, z = tensors[f"{index}.stretch"].tolist()
            warp = Warp((x, y, z), bool(tensors[f"{index}.contracted"]))
        smooth = bool(tensors.get(f"{index}.smooth", False))  # from format 4
        parts.append(Part(grid, features, decoder, placement, bool(random), backend, warp, smooth))
    return parts


def draw(parts: list[Part], rays: Rays) -> Tensor:  # [R, 5] colour, depth, opacity
    """One part takes one launch. The hits of several are merged by depth, so they may overlap."""
    if len(parts) == 1:
        return parts[0].backend.op(voxels_torch.draw)(parts[0].query(rays))
    return _merged(parts, rays, torch.full_like(rays.origins[:, 0], torch.inf))


def draw_between(parts: list[Part], rays: Rays, first: Tensor, last: Tensor) -> Tensor:  # [R] each -> [R, 5]
    """`draw`, from `t` = `first` on, and without the hits whose middle is beyond `last`."""
    sums = _merged(parts, advanced(rays, first), last - first)
    sums[:, 3] += first * sums[:, 4]
    return sums


def _merged(parts: list[Part], rays: Rays, last: Tensor) -> Tensor:
    sums = []
    for *chunk, limit in zip(*(x.split(MERGED_RAYS) for x in (*rays, last))):
        found = [part.backend.op(voxels_torch.hits)(part.query(Rays(*chunk))) for part in parts]
        hits = Hits(*map(torch.cat, zip(*found)))
        # Depths are positive, so their bits sort as they do.
        order = (hits.ray << 32 | hits.depth.view(torch.int32)).argsort(stable=True)
        order = order[(hits.depth < limit[hits.ray])[order]]
        sums.append(voxels_torch.composite(Hits(*(x[order] for x in hits)), len(limit))[0])
    return torch.cat(sums)
