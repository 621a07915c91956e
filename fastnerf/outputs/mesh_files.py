"""Writing a `trimesh.Trimesh` so that other programs show its true shape and colours."""

from pathlib import Path
from typing import Any

import numpy as np

FAR = 100  # sizes from the origin, beyond which float32 is coarser than a hundred-thousandth of the mesh
UNLIT = "KHR_materials_unlit"  # the photos' light is already in the colours


def write(surface: Any, path: Path, up: np.ndarray) -> None:
    """The format follows the suffix. `up` is in the mesh's coordinates."""
    suffix = path.suffix.lower()
    if suffix == ".glb":
        path.write_bytes(_glb(surface, up))
    elif suffix == ".ply":
        path.write_bytes(_ply(surface))
    else:
        surface.export(path)


def is_far(surface: Any) -> bool:
    return bool(np.abs(surface.bounds).max() > FAR * surface.extents.max())


def _ply(surface: Any) -> bytes:
    """trimesh's own writer has only float32."""
    types = {"double": "<f8", "float": "<f4", "uchar": "u1"}
    groups = [
        ("double" if is_far(surface) else "float", "x y z", surface.vertices),
        ("float", "nx ny nz", surface.vertex_normals),
        ("uchar", "red green blue", surface.visual.vertex_colors[:, :3]),
    ]
    header = ["ply", "format binary_little_endian 1.0", f"element vertex {len(surface.vertices)}"]
    header += [f"property {kind} {name}" for kind, names, _ in groups for name in names.split()]
    header += [f"element face {len(surface.faces)}", "property list uchar int vertex_indices", "end_header\n"]
    vertices = np.hstack([np.ascontiguousarray(x, types[kind]).view("u1") for kind, _, x in groups])
    faces = np.insert(np.ascontiguousarray(surface.faces, "<i4").view("u1"), 0, 3, axis=1)
    return "\n".join(header).encode() + vertices.tobytes() + faces.tobytes()


def _glb(surface: Any, up: np.ndarray) -> bytes:
    """Vertices are float32 about their middle. The node, in doubles, puts them back and turns up to +y."""
    import trimesh

    turn, middle = trimesh.geometry.align_vectors(up, [0, 1, 0]), surface.bounds.mean(axis=0)
    centred: Any = trimesh.Trimesh(surface.vertices - middle, surface.faces, process=False)
    centred.vertex_normals = surface.vertex_normals
    # glTF's vertex colours are linear, where bytes would band the shadows.
    srgb = surface.visual.vertex_colors[:, :3] / 255
    linear = np.where(srgb < 0.04045, srgb / 12.92, ((srgb + 0.055) / 1.055) ** 2.4)
    centred.vertex_attributes["_LINEAR"] = linear.astype(np.float32)

    def finish(tree: dict) -> None:
        primitive = tree["meshes"][0]["primitives"][0]
        primitive["attributes"]["COLOR_0"] = primitive["attributes"].pop("_LINEAR")
        primitive["material"] = 0
        tree["materials"] = [{"pbrMetallicRoughness": {"metallicFactor": 0}, "extensions": {UNLIT: {}}}]
        tree["extensionsUsed"] = [UNLIT]

    scene = trimesh.Scene()
    scene.add_geometry(centred, transform=turn @ trimesh.transformations.translation_matrix(middle))
    return trimesh.exchange.gltf.export_glb(scene, include_normals=True, tree_postprocessor=finish)
