"""Writing a trimesh mesh or point cloud so that other programs show its true shape and colours."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from fastnerf.core import files
from fastnerf.core.errors import UserError
from fastnerf.outputs.originals import check_not_original

FAR = 100  # sizes from the origin, beyond which float32 is coarser than a hundred-thousandth of the mesh
UNLIT = "KHR_materials_unlit"  # the photos' light is already in the colours
UP = {".ply": (0, 0, 1), ".stl": (0, 0, 1), ".obj": (0, 1, 0), ".glb": (0, 1, 0)}  # as their readers expect


@contextmanager
def writer(path: Path) -> Iterator[Callable[[Any, np.ndarray, bool], None]]:
    """Fails at once if `path` cannot be written. Yields `write(geometry, up, upright)`, to be called once.

    With `upright`, the geometry itself is centred on the origin and turned to the format's up.
    """
    suffix = path.suffix.lower()

    def write(geometry: Any, up: np.ndarray, upright: bool) -> None:
        import trimesh

        if upright:
            geometry.apply_transform(trimesh.geometry.align_vectors(up, UP[suffix]))
            geometry.apply_translation(-geometry.bounds.mean(axis=0))
            up = np.array(UP[suffix])
        if suffix == ".glb":
            partial.write_bytes(_glb(geometry, up))
        elif suffix == ".ply":
            partial.write_bytes(_ply(geometry))
        elif suffix == ".obj":
            partial.write_text(_obj(geometry, path), "utf-8")
        elif _is_far(geometry):
            raise UserError("STL holds float32, which is too coarse this far from the origin. Add --upright.")
        else:
            geometry.export(partial)

    with files.atomic(path) as partial:
        yield write


def _is_far(geometry: Any) -> bool:
    return bool(np.abs(geometry.bounds).max() > FAR * geometry.extents.max())


def _ply(geometry: Any) -> bytes:
    """trimesh's own writer has only float32."""
    types, faces = {"double": "<f8", "float": "<f4", "uchar": "u1"}, getattr(geometry, "faces", None)
    groups = [
        ("double" if _is_far(geometry) else "float", "x y z", geometry.vertices),
        *([] if faces is None else [("float", "nx ny nz", geometry.vertex_normals)]),
        ("uchar", "red green blue", geometry.visual.vertex_colors[:, :3]),
    ]
    header = ["ply", "format binary_little_endian 1.0", f"element vertex {len(geometry.vertices)}"]
    header += [f"property {kind} {name}" for kind, names, _ in groups for name in names.split()]
    body = np.hstack([np.ascontiguousarray(x, types[kind]).view("u1") for kind, _, x in groups]).tobytes()
    if faces is not None:
        header += [f"element face {len(faces)}", "property list uchar int vertex_indices"]
        body += np.insert(np.ascontiguousarray(faces, "<i4").view("u1"), 0, 3, axis=1).tobytes()
    return "\n".join([*header, "end_header\n"]).encode() + body


def _obj(surface: Any, path: Path) -> str:
    """A texture and its material are written beside `path`. OBJ cannot name a file with a space."""
    import trimesh

    name = re.sub(r"[^\w.-]", "_", path.stem)
    if surface.visual.kind == "texture":
        surface.visual.material.name = f"{name}-texture"
    text, companions = trimesh.exchange.obj.export_obj(
        surface, include_normals=True, return_texture=True, mtl_name=f"{name}.mtl", header=None
    )
    for file, content in companions.items():
        check_not_original("--out", path.with_name(file), None)
        with files.atomic(path.with_name(file)) as partial:
            partial.write_bytes(content)
    return text


def _glb(surface: Any, up: np.ndarray) -> bytes:
    """Vertices are float32 about their middle. The node, in doubles, puts them back and turns up to +y."""
    import trimesh

    turn, middle = trimesh.geometry.align_vectors(up, UP[".glb"]), surface.bounds.mean(axis=0)
    centred: Any = trimesh.Trimesh(surface.vertices - middle, surface.faces, process=False)
    centred.vertex_normals = surface.vertex_normals
    if surface.visual.kind == "texture":
        centred.visual = surface.visual.copy()
    else:  # glTF's vertex colours are linear, where bytes would band the shadows
        srgb = surface.visual.vertex_colors[:, :3] / 255
        linear = np.where(srgb < 0.04045, srgb / 12.92, ((srgb + 0.055) / 1.055) ** 2.4)
        centred.vertex_attributes["_LINEAR"] = linear.astype(np.float32)

    def finish(tree: dict) -> None:
        primitive, shading = tree["meshes"][0]["primitives"][0], {"metallicFactor": 0}
        if "_LINEAR" in primitive["attributes"]:
            primitive["attributes"]["COLOR_0"] = primitive["attributes"].pop("_LINEAR")
        else:
            shading["baseColorTexture"] = tree["materials"][0]["pbrMetallicRoughness"]["baseColorTexture"]
        primitive["material"] = 0
        tree["materials"] = [{"pbrMetallicRoughness": shading, "extensions": {UNLIT: {}}}]
        tree["extensionsUsed"] = [UNLIT]

    scene = trimesh.Scene()
    scene.add_geometry(centred, transform=turn @ trimesh.transformations.translation_matrix(middle))
    return trimesh.exchange.gltf.export_glb(scene, include_normals=True, tree_postprocessor=finish)
