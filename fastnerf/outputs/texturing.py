"""Unwrapping a mesh, and painting its texture."""

import logging
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

log = logging.getLogger(__name__)
PADDING = 2  # texels round each chart


def baked(
    surface: Any,
    paint: Callable[[np.ndarray, np.ndarray], np.ndarray],  # positions and normals [N, 3] -> bytes [N, 3]
    side: int,
) -> tuple[np.ndarray, np.ndarray, Any]:
    """Seams split vertices. Gives the old vertex of each new one, the new faces, and their visuals."""
    import trimesh
    import xatlas
    from scipy import ndimage

    log.info("Unwrapping %d triangles", len(surface.faces))
    atlas, packing = xatlas.Atlas(), xatlas.PackOptions()
    packing.resolution, packing.padding = side, PADDING
    atlas.add_mesh(surface.vertices, surface.faces)
    atlas.generate(pack_options=packing)
    source, faces, uv = atlas[0]

    log.info("Painting a texture of %d×%d", atlas.width, atlas.height)
    corners = (uv * [atlas.width, atlas.height])[faces] - 0.5  # [F, 3, 2], with texels at whole numbers
    owners = Image.new("I", (atlas.width, atlas.height), -1)
    pen = ImageDraw.Draw(owners)
    for index, triangle in enumerate(corners.round().reshape(-1, 6).tolist()):
        pen.polygon(triangle, index)
    owner = np.asarray(owners)
    row, column = (owner >= 0).nonzero()
    face = owner[row, column]
    (a, b, c), texel = corners[face].transpose(1, 0, 2), np.stack([column, row], axis=1)
    areas = np.stack([_cross(p - texel, q - texel) for p, q in ((b, c), (c, a), (a, b))], axis=1)
    weights = (areas * np.sign(areas.sum(axis=1, keepdims=True))).clip(min=1e-9)
    weights /= weights.sum(axis=1, keepdims=True)
    vertex, image = source[faces[face]], np.zeros((*owner.shape, 3), np.uint8)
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


def _cross(a: np.ndarray, b: np.ndarray) -> np.ndarray:  # [N, 2] each -> [N]
    return a[:, 0] * b[:, 1] - a[:, 1] * b[:, 0]
