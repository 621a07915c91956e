"""Unwrapping a mesh, and painting its texture."""

import logging
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from fastnerf.core.progress import track
from fastnerf.outputs.scan import CHUNK

log = logging.getLogger(__name__)
PADDING = 2  # texels round each chart
PIECE = 1000  # triangles unwrapped together: xatlas's time grows with the square of a chart's size


def baked(
    surface: Any,
    paint: Callable[[np.ndarray, np.ndarray], np.ndarray],  # positions and normals [N, 3] -> bytes [N, 3]
    side: int,
) -> tuple[np.ndarray, np.ndarray, Any]:
    """Seams split vertices. Gives the old vertex of each new one, the new faces, and their visuals."""
    import trimesh
    from scipy import ndimage

    log.info("Unwrapping %d triangles", len(surface.faces))
    source, faces, uv, size = _unwrapped(surface, side)

    log.info("Painting a texture of %d×%d", *size)
    corners = (uv * size)[faces] - 0.5  # [F, 3, 2], with texels at whole numbers
    owners = Image.new("I", size, -1)
    pen = ImageDraw.Draw(owners)
    for index, triangle in enumerate(corners.round().reshape(-1, 6).tolist()):
        pen.polygon(triangle, index)
    owner = np.asarray(owners)
    texels, image = np.argwhere(owner >= 0), np.zeros((*owner.shape, 3), np.uint8)
    for start in track(range(0, len(texels), CHUNK), "Painting"):
        row, column = texels[start : start + CHUNK].T
        face = owner[row, column]
        weights, vertex = _barycentric(corners[face], np.stack([column, row], axis=1)), source[faces[face]]
        image[row, column] = paint(
            *(np.einsum("nk,nkc->nc", weights, x[vertex]) for x in (surface.vertices, surface.vertex_normals))
        )
    # Filtering reads beyond a chart's edge, so every other texel repeats the nearest.
    image = image[
        tuple(ndimage.distance_transform_edt(owner < 0, return_distances=False, return_indices=True))
    ]
    white = [255] * 4
    material = trimesh.visual.material.SimpleMaterial(
        Image.fromarray(image[::-1]), white, white, [0, 0, 0, 255]
    )
    return source, faces, trimesh.visual.TextureVisuals(uv, material)


def _unwrapped(surface: Any, side: int) -> tuple[np.ndarray, np.ndarray, np.ndarray, tuple[int, int]]:
    """The old vertex of each new one, the new faces, their places in one atlas, and its width and height."""
    import xatlas

    atlas, packing, originals = xatlas.Atlas(), xatlas.PackOptions(), []
    packing.resolution, packing.padding = side, PADDING
    for piece in _pieces(surface.triangles_center, np.arange(len(surface.faces))):
        used, faces = np.unique(surface.faces[piece], return_inverse=True)
        atlas.add_mesh(surface.vertices[used], faces.reshape(-1, 3))
        originals.append(used)
    atlas.generate(pack_options=packing)
    parts, start = [], 0
    for index, used in enumerate(originals):
        source, faces, uv = atlas[index]
        parts.append((used[source], faces + start, uv))
        start += len(source)
    source, faces, uv = map(np.concatenate, zip(*parts))
    return source, faces, uv, (atlas.width, atlas.height)


def _pieces(centres: np.ndarray, faces: np.ndarray) -> list[np.ndarray]:  # [F, 3], and indices into it
    """Halves the faces across their longest side, until no piece has more than `PIECE`."""
    if len(faces) <= PIECE:
        return [faces]
    order = centres[faces, np.ptp(centres[faces], axis=0).argmax()].argsort()
    return [piece for half in np.array_split(faces[order], 2) for piece in _pieces(centres, half)]


def _barycentric(corners: np.ndarray, points: np.ndarray) -> np.ndarray:  # [N, 3, 2], [N, 2] -> [N, 3]
    """A point outside its triangle is moved on to it."""
    a, b, c = corners.transpose(1, 0, 2) - points
    areas = np.stack([_cross(b, c), _cross(c, a), _cross(a, b)], axis=1)
    weights = (areas * np.sign(areas.sum(axis=1, keepdims=True))).clip(min=1e-9)
    return weights / weights.sum(axis=1, keepdims=True)


def _cross(a: np.ndarray, b: np.ndarray) -> np.ndarray:  # [N, 2] each -> [N]
    return a[:, 0] * b[:, 1] - a[:, 1] * b[:, 0]
