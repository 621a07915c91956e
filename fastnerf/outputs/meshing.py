"""A coloured triangle mesh of a run, in the scene's own coordinates.

Training constrains density only where a camera saw it, so a plain level set also holds fog inside solids and
floaters in unseen space. The training cameras therefore choose the box, the level and the parts to keep, and
give the colours. N counts vertices.
"""

import logging
import math
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
import torch.nn.functional as F
from torch import Tensor

from fastnerf.config import Box, SceneConfig
from fastnerf.core import files
from fastnerf.core.cameras import Cameras, evenly_spaced
from fastnerf.core.errors import UserError, check_range, require
from fastnerf.core.progress import track
from fastnerf.core.space import INNER
from fastnerf.outputs import mesh_files
from fastnerf.outputs.depth import probe, surface_depth
from fastnerf.outputs.metrics import to_bytes
from fastnerf.runs.run import Run

log = logging.getLogger(__name__)
FORMATS = (".ply", ".obj", ".glb")
WITNESSES = 64  # training cameras that decide what was seen
SPARES = 3  # cameras to try for a vertex's colour when something translucent is in the way
MIN_SEEN = 16  # vertices; a part with fewer in view, or under a thousandth of all in view, is a speck
BYTES_PER_POINT = 16


def mesh(
    run: Run,
    out: Path | str,
    resolution: int | None = None,
    box: Box | None = None,
    level: float | None = None,
) -> Any:
    """Write a PLY, OBJ or GLB, and return it as a `trimesh.Trimesh`.

    `resolution` counts grid cells along the longest side of `box`, which is in the scene's coordinates.
    `level` is the density of the surface, per unit of model length.
    """
    out = Path(out).expanduser()
    if out.suffix.lower() not in FORMATS or out.is_dir():
        raise UserError(f"Cannot write {out}: --out takes a file ending in {', '.join(FORMATS)}")
    check_range("--resolution", resolution, 8, 1024)
    check_range("--level", level, 1e-9, 1e9)
    box = SceneConfig(box=box).box
    trimesh = require("trimesh", "mesh")
    require("skimage.measure", "mesh")
    with files.atomic(out) as partial:
        vertices, faces, colours = _extract(
            run, resolution or (384 if run.model.backend.gpu else 160), box, level
        )
        result = trimesh.Trimesh(vertices, faces, vertex_colors=to_bytes(colours).numpy(), process=False)
        mesh_files.write(result, partial, np.array(run.space.up))
    log.info("Wrote %s: %d vertices, %d triangles", out, len(vertices), len(faces))
    return result


def _extract(
    run: Run, resolution: int, box: Box | None, level: float | None
) -> tuple[np.ndarray, np.ndarray, Tensor]:  # vertices [N, 3], faces, colours [N, 3]
    import trimesh

    train = run.cameras["train"]
    hits, depths = probe(run, train, rays=2**17 if run.model.backend.gpu else 2**13)
    solid = _density(run, hits) > 0  # a ray that stops in two places has its mean depth in the air
    hits, depths = hits[solid], depths[solid]
    if not len(hits) and (box is None or level is None):
        raise UserError(
            "The field has no surface: no training camera sees anything opaque. "
            "Train for longer, or give both --box and --level."
        )
    corners = torch.tensor(box, dtype=torch.float64).view(2, 3) if box else _box(run, hits, depths)
    if level is None:
        level = _level(run, hits[((corners[0] <= hits) & (hits <= corners[1])).all(dim=1)])
    cell = float((corners[1] - corners[0]).max()) / resolution
    where = f"--box {' '.join(f'{x:.8g}' for x in corners.flatten())} --level {level:.3g}"
    log.info("Meshing with %s --resolution %d", where, resolution)

    surface = trimesh.Trimesh(*_level_set(run, corners, cell, level), process=False)
    if not surface.is_empty:
        witnesses = train.select(evenly_spaced(len(train), WITNESSES))
        witness = _witnesses(witnesses, torch.tensor(surface.vertices), _normals(surface), cell)
        surface.update_faces(
            _kept_faces(surface, witness[:, 0].numpy() >= 0, whole=run.space.kind == "bounded")
        )
    if not len(surface.faces):
        raise UserError(f"No training camera sees a surface with {where}. Try another box or a lower level.")
    used, faces = np.unique(surface.faces, return_inverse=True)
    vertices = surface.vertices[used]
    return (
        vertices,
        faces.reshape(-1, 3),
        _colours(run, torch.tensor(vertices), witnesses, witness[used], cell),
    )


def _box(run: Run, hits: Tensor, depths: Tensor) -> Tensor:  # [2, 3]
    """Around what the cameras see, the distant background aside."""
    from scipy.spatial import KDTree

    if run.space.kind == "bounded":
        spacing = KDTree(hits).query(hits, k=[4])[0][:, 0]
        hits = hits[spacing <= 5 * np.median(spacing)]  # lone hits are floaters
    elif run.space.kind == "forward":
        hits = hits[depths <= 2 * depths.median()]
    else:
        reach = run.space.points(hits).abs().amax(dim=1)
        hits = hits[reach <= max(INNER, float(reach.quantile(0.25)))]
    stray = 0 if run.space.kind == "bounded" else 0.01
    lower, upper = hits.quantile(torch.tensor([stray, 1 - stray]).double(), dim=0)
    margin = max(0.05 * float((upper - lower).max()), 0.01 / run.space.scale)
    return torch.stack([lower - margin, upper + margin])


def _level(run: Run, hits: Tensor) -> float:
    """Half of a low density among the points where rays stop, so that soft surfaces stay closed too."""
    if not len(hits):
        raise UserError(
            "The field has no surface in the box. Give another --box, in the scene's coordinates."
        )
    return float(_density(run, hits).quantile(0.1)) / 2


@torch.no_grad()
def _density(run: Run, points: Tensor) -> Tensor:  # [N, 3] in the scene's coordinates -> [N]
    space = run.space
    points = space.points(points.to(run.model.backend.device))
    inside = points.isfinite().all(dim=1)
    if space.kind != "unbounded":  # a network has values beyond its box, which nothing trained
        inside &= (
            (points.new_tensor(space.lower) <= points) & (points <= points.new_tensor(space.upper))
        ).all(1)
    density = points.new_zeros(len(points))
    if inside.any():
        with run.lock, run.model.backend.current():
            density[inside] = torch.cat([run.model.density(part) for part in points[inside].split(2**16)])
    return density.nan_to_num().cpu()


def _level_set(run: Run, corners: Tensor, cell: float, level: float) -> tuple[np.ndarray, np.ndarray]:
    from scipy import ndimage
    from skimage.measure import marching_cubes

    shape = ((corners[1] - corners[0]) / cell).round().long().clamp(min=1) + 1
    if (needed := BYTES_PER_POINT * int(shape.prod())) > psutil.virtual_memory().available:
        raise UserError(f"The grid needs {needed / 1e9:.1f} GB, more than is free. Lower --resolution.")
    x, y, z = (
        start + cell * torch.arange(count).double() for start, count in zip(corners[0], shape.tolist())
    )
    x, y, z = (axis.to(run.model.backend.device) for axis in (x, y, z))
    closed = int(run.space.kind == "bounded")  # a layer of empty cells caps whatever the box cuts
    volume = np.zeros((shape + 2 * closed).tolist(), np.float32)
    inner = volume[1:-1, 1:-1, 1:-1] if closed else volume
    for index in track(range(len(x)), "Sampling density"):
        density = _density(run, torch.cartesian_prod(x[index : index + 1], y, z)).view(len(y), len(z))
        # Density spans decades across a surface. Squashed, it interpolates without terraces.
        inner[index] = (1 - level / (density + level)).numpy()
    if not volume.min() < 0.5 < volume.max():
        return np.zeros((0, 3)), np.zeros((0, 3), int)
    # Fill whatever is enclosed but for pinholes, leaving the outer cells as they are.
    solid = ndimage.binary_fill_holes(ndimage.binary_dilation(volume > 0.5))
    volume[ndimage.binary_erosion(solid, iterations=2)] = 1
    vertices, faces, *_ = marching_cubes(volume, 0.5, gradient_direction="ascent")
    return corners[0].numpy() + cell * (vertices.astype(np.float64) - closed), faces


def _normals(surface: Any) -> Tensor:  # [N, 3]
    faces, crosses = torch.tensor(surface.faces), torch.tensor(surface.triangles_cross)
    normals = torch.zeros(len(surface.vertices), 3).double()
    return F.normalize(
        normals.index_add_(0, faces.flatten(), crosses.repeat_interleave(3, 0)), dim=1, eps=1e-30
    )


def _witnesses(cameras: Cameras, vertices: Tensor, normals: Tensor, cell: float) -> Tensor:  # [N, 1 + SPARES]
    """The camera that sees each vertex most squarely, then spares that see it; or -1. Ignores distortion."""
    best, witness = (
        torch.zeros(len(vertices), 1 + SPARES).double(),
        torch.full((len(vertices), 1 + SPARES), -1),
    )
    luck = torch.rand(len(cameras), SPARES, generator=torch.Generator().manual_seed(0))
    for index, (pose, lens, size) in enumerate(zip(cameras.poses, cameras.intrinsics, cameras.sizes)):
        offsets = vertices - pose[:, 3]
        x, y, z = (offsets @ pose[:, :3]).unbind(1)
        xy = torch.stack([-x, y], dim=1) / z[:, None] * lens[:2] + lens[2:]
        framed = ((z < 0) & ((xy >= 0) & (xy < size)).all(dim=1)).nonzero()[:, 0]
        if not len(framed):
            continue
        # A depth buffer of the vertices themselves, with pixels wide enough that a surface leaves no gaps.
        depth = -z[framed]
        pixel = max(1.5 * cell * float(lens[0] / depth.median()), float(size.max()) / 2048)
        column, row = (xy[framed] / pixel).long().unbind(1)
        side = math.ceil(size.max() / pixel) + 1
        slot = row * side + column
        nearest = depth.new_full((side**2,), torch.inf).scatter_reduce_(0, slot, depth, "amin")
        visible = framed[depth <= nearest[slot] + 3 * cell]
        facing = -(F.normalize(offsets[visible], dim=1) * normals[visible]).sum(dim=1, keepdim=True)
        score = torch.cat(
            [facing + 0.2, (facing > 0.2) * luck[index]], dim=1
        )  # normals are noisy by about 0.2
        witness[visible] = torch.where(score > best[visible], index, witness[visible])
        best[visible] = best[visible].maximum(score)
    return witness


def _kept_faces(surface: Any, seen: np.ndarray, whole: bool) -> np.ndarray:
    """Faces of the connected parts that cameras saw: `whole`, so an object stays closed, or only as seen."""
    from trimesh.graph import connected_component_labels

    kept = np.ones(len(surface.faces), bool) if whole else seen[surface.faces].any(axis=1)
    edges = surface.faces[kept][:, [0, 1, 1, 2]].reshape(-1, 2)
    part = connected_component_labels(edges, len(seen))
    count = np.bincount(part, weights=seen)
    real = (count >= max(MIN_SEEN, 1e-3 * count.sum())) & (count >= 0.1 * np.bincount(part))
    return kept & real[part[surface.faces[:, 0]]]


def _colours(run: Run, vertices: Tensor, cameras: Cameras, witness: Tensor, cell: float) -> Tensor:  # [N, 3]
    """What a witness whose ray stops at the vertex renders, less the background; else a neighbour's."""
    from scipy.spatial import KDTree

    colours, misses = torch.zeros(len(vertices), 3), torch.full((len(vertices),), torch.inf)
    tolerance = -1.0
    for camera in witness.T:
        wanted = ((camera >= 0) & (misses > tolerance)).nonzero()[:, 0]
        for part in track(wanted.split(2**13), "Colouring"):
            backward, origins = cameras.poses[camera[part], :, 2:].unbind(2)
            offsets = vertices[part] - origins
            depth = -(offsets * backward).sum(dim=1)
            pixels = run.render_rays(origins, offsets / depth[:, None])
            miss, opacity = (surface_depth(pixels) - depth).abs().float(), pixels.opacity[:, None]
            better = (miss < misses[part]) & (pixels.opacity > 0.5)  # a grazing ray may pass the surface by
            colour = (pixels.rgb - (1 - opacity) * torch.tensor(run.space.background)) / opacity
            colours[part[better]], misses[part[better]] = colour[better], miss[better]
        tolerance = max(
            3 * cell, float(misses.where(misses.isfinite(), torch.nan).nanmedian().nan_to_num()) * 3
        )
    known = misses.isfinite()
    if not known.any():  # a level set in a haze
        return torch.full_like(colours, 0.5)
    colours[~known] = colours[known][KDTree(vertices[known]).query(vertices[~known])[1]]
    return colours.clamp(0, 1)
