"""A coloured triangle mesh of a run, in the scene's own coordinates.

Training constrains where rays stop far better than it does the density, so the surface is fused from
rendered depth maps (Curless and Levoy 1996). Until its last step the mesh is in cells of the lattice.
"""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
import torch.nn.functional as F

from fastnerf.config import Box, checked_box
from fastnerf.core.crop import Crop
from fastnerf.core.errors import UserError, check_range, require
from fastnerf.outputs import cropping, mesh_files, subject, texturing, volumes
from fastnerf.outputs.depth import probe
from fastnerf.outputs.metrics import to_bytes
from fastnerf.outputs.scan import Lattice, View, colours, scan
from fastnerf.runs.run import Run

log = logging.getLogger(__name__)
FORMATS = (".ply", ".obj", ".glb", ".stl")
BYTES_PER_POINT = 40
SMOOTHING = 0.8  # cells
SPECK = 0.01  # a piece with less than this share of the largest one's triangles is dropped
GRAZING = 0.1  # an open sheet keeps the faces that have a larger cosine toward the cameras
MARGIN = 0.05  # round the subject


def mesh(
    run: Run,
    out: Path | str,
    resolution: int | None = None,
    box: Box | None = None,
    level: float | None = None,
    crop: cropping.Choice = "saved",
    triangles: int = 100_000,
    texture: bool = False,
    upright: bool = False,
    points: int | None = None,
) -> Any:
    """Write a PLY, OBJ, GLB or STL, and return it as a `trimesh.Trimesh`, or with `points` a `PointCloud`.

    `resolution` counts cells along the longest side of `box`, which has the scene's axes, or else of `crop`.
    With `level`, the surface is where the density per unit of model length has that value.
    """
    out = Path(out).expanduser()
    _check(out, resolution, level, triangles, texture, points)
    if box is not None and not isinstance(crop, str):
        raise UserError("Give --box, along the scene's axes, or --crop, along upright ones, but not both.")
    if box is None:
        run = cropping.cropped(run, crop)
    else:
        run = replace(run, crop=Crop(checked_box("--box", box), replace(run.space, up=(0.0, 0.0, 1.0))))
    with mesh_files.writer(out) as write:
        lattice = Lattice(
            run.crop or _around_subject(run), resolution or (384 if run.model.backend.gpu else 160)
        )
        if (needed := BYTES_PER_POINT * np.prod(lattice.shape)) > psutil.virtual_memory().available:
            raise UserError(f"The grid needs {needed / 1e9:.1f} GB, more than is free. Lower --resolution.")
        where = str(lattice.box).replace("--crop", "--box") if box else lattice.box
        log.info("Meshing with %s --resolution %d", where, lattice.resolution)
        views = scan(run, lattice)
        surface = _surface(run, lattice, views, level) if views else None
        if surface is None:
            hint = "Train for longer, or try another box" if level is None else "Try a lower --level"
            raise UserError(f"No training camera sees a surface with {where}. {hint}.")
        result = _dressed(_simplified(surface, triangles), views, lattice, texture, points)
        write(result, np.array(run.space.up), upright)
    count = f"{points} points" if points else f"{len(result.faces)} triangles"
    log.info("Wrote %s: %s", out, count)
    return result


def _check(
    out: Path, resolution: int | None, level: float | None, triangles: int, texture: bool, points: int | None
) -> None:
    suffix = out.suffix.lower()
    if suffix not in FORMATS or out.is_dir():
        raise UserError(f"Cannot write {out}: --out takes a file ending in {', '.join(FORMATS)}")
    if texture and suffix not in (".glb", ".obj"):
        raise UserError(f"--texture needs a .glb or an .obj, not {out}")
    if points is not None and suffix != ".ply":
        raise UserError(f"--points needs a .ply, not {out}")
    check_range("--resolution", resolution, 8, 1024)
    check_range("--level", level, 1e-9, 1e9)
    check_range("--triangles", triangles, 100, 10**9)
    check_range("--points", points, 1, 10**7)
    for module in ("trimesh", "skimage.measure", "fast_simplification", *["xatlas"] * texture):
        require(module, "mesh")


def _around_subject(run: Run) -> Crop:
    rays = 2**15 if run.model.backend.gpu else 2**13
    points = subject.subject_points(run, rays)
    if not len(points) or run.space.kind == "forward":  # nothing stands out, so take all but the distance
        hits, depths = probe(run, run.cameras["train"], rays)
        points = hits[depths <= 2 * depths.median()]
    if not len(points):
        raise UserError(
            "The field has no surface: no training camera sees anything opaque. "
            "Train for longer, or give both --box and --level."
        )
    corners = subject.bounds(run, points)
    margin = max(MARGIN * float(corners.diff(dim=0).max()), 0.01 / run.space.scale)
    return Crop(tuple((corners + torch.tensor([[-margin], [margin]])).flatten().tolist()), run.space)


def _surface(run: Run, lattice: Lattice, views: list[View], level: float | None) -> Any:
    """Closed, unless the cameras saw only a front; None if there is none."""
    import trimesh
    from scipy import ndimage
    from skimage.measure import marching_cubes

    if level is None:
        volume, seen = (x.numpy() for x in volumes.fused(views, lattice))
        volume = ndimage.gaussian_filter(volume, SMOOTHING, mode="nearest")
    else:
        volume = volumes.level_set(run, lattice, level).numpy()
        seen = np.ones(volume.shape, bool)
    if not volume.min() < 0:
        return None
    volume, seen = np.pad(volume, 1, constant_values=1), np.pad(seen, 1)  # caps whatever the box cuts
    # Fill whatever is enclosed but for pinholes, leaving the outer cells as they are.
    air = ndimage.label(~ndimage.binary_dilation(volume < 0, mask=np.pad(np.ones(lattice.shape, bool), 1)))[0]
    volume[ndimage.binary_erosion(air != air[0, 0, 0], iterations=2)] = -1
    volume[np.abs(volume) < 1e-3] = 1e-3  # or vertices would coincide
    vertices, faces, *_ = marching_cubes(volume, 0, gradient_direction="descent")
    if run.space.kind == "forward":
        inner = ((vertices >= 1) & (vertices <= lattice.shape)).all(axis=1)
        faces = faces[(inner & seen[tuple(vertices.round().astype(int).T)])[faces].all(axis=1)]
        a, b, c = torch.tensor(vertices[faces.T] - 1)
        normals = torch.linalg.cross(b - a, c - a)
        facing = torch.stack([F.cosine_similarity(normals, view.eye.cpu() - a, eps=1e-20) for view in views])
        faces = faces[(facing.mean(dim=0) > GRAZING).numpy()]
    if not len(faces):
        return None
    surface: Any = trimesh.Trimesh(vertices - 1, faces, process=False)
    piece = trimesh.graph.connected_component_labels(surface.edges, len(vertices))[faces[:, 0]]
    sizes = np.bincount(piece)
    # What surrounds a walk-around's subject is mostly fog, so there only the subject itself is kept.
    share = 1 if run.space.kind == "unbounded" and not run.crop else SPECK
    surface.update_faces(sizes[piece] >= share * sizes.max())
    surface.remove_unreferenced_vertices()
    return surface


def _simplified(surface: Any, triangles: int) -> Any:
    for aggression in range(5, 12):  # a gentle pass keeps more detail, but may stop short
        if len(surface.faces) <= triangles:
            break
        log.info("Simplifying %d triangles", len(surface.faces))
        surface = surface.simplify_quadric_decimation(face_count=triangles, aggression=aggression)
        # A sliver that collapses leaves two triangles back to back.
        _, twin, count = np.unique(np.sort(surface.faces), axis=0, return_inverse=True, return_counts=True)
        surface.update_faces(count[twin.ravel()] == 1)
        surface.remove_unreferenced_vertices()
    return surface


def _dressed(surface: Any, views: list[View], lattice: Lattice, texture: bool, points: int | None) -> Any:
    """With colours, in the scene's coordinates."""
    import trimesh

    def paint(positions: np.ndarray, normals: np.ndarray) -> np.ndarray:
        return to_bytes(colours(views, torch.tensor(positions), torch.tensor(normals))).numpy()

    vertices, faces, normals = surface.vertices, surface.faces, surface.vertex_normals
    if points:
        vertices, face = trimesh.sample.sample_surface(surface, points, seed=0)
        return trimesh.PointCloud(
            lattice.to_scene(torch.tensor(vertices)), paint(vertices, surface.face_normals[face])
        )
    if texture:
        side = 4096 if views[0].eye.is_cuda else 1024
        source, faces, visual = texturing.baked(surface, paint, side)
        vertices, normals = vertices[source], normals[source]
    else:
        visual = trimesh.visual.ColorVisuals(vertex_colors=paint(vertices, normals))
    vertices, normals = lattice.to_scene(torch.tensor(vertices)).numpy(), normals @ lattice.box.axes.numpy()
    return trimesh.Trimesh(vertices, faces, vertex_normals=normals, visual=visual, process=False)
