"""A DIVeR run as one web page, drawn with WebGL2. P counts vertices, and W is the decoder's width."""

import base64
import html
import json
import logging
import zlib
from importlib import resources
from pathlib import Path
from string import Template
from typing import Any

import torch
from torch import Tensor

from fastnerf.core import files
from fastnerf.core.crop import Crop
from fastnerf.core.errors import UserError
from fastnerf.models.diver.grid import Grid
from fastnerf.outputs import cropping, subject
from fastnerf.runs import format as runs
from fastnerf.runs.run import Run
from fastnerf_kernels.diver import decoder_torch as rows

log = logging.getLogger(__name__)
VERTEX = 128  # in a cell's byte: whether it has features. The lower bits say how far it is from any voxel.
LEVELS = 63  # either side of zero. Halving them would save 5 bytes a vertex, and cost 5 dB.


def export_page(run: Run, out: Path | str, crop: cropping.Choice = "saved") -> None:
    """Write an .html file that orbits the run in a browser, with no server and no network."""
    out = Path(out).expanduser()
    if out.suffix.lower() != ".html" or out.is_dir():
        raise UserError(f"Cannot write {out}: --out takes a file ending in .html")
    if run.config.method == "nerf":
        raise UserError("A browser cannot draw NeRF's network in real time. Train with --method diver64.")
    run = cropping.cropped(run, crop)
    with files.atomic(out) as partial:
        with run.lock:
            tensors = {name: tensor.cpu() for name, tensor in run.model.export().items()}
        names = sorted({name.partition(".")[0] for name in tensors}, key=int)
        parts = [runs.section(tensors, name) for name in names]
        parts = [part for part in (_inside(part, run.crop) for part in parts) if part] if run.crop else parts
        if not parts:
            raise UserError(f"Nothing of the run lies within {run.crop}")
        scene = {"parts": list(map(_part, parts)), **_view(run)}
        sources = {file.name: file for file in resources.files(__name__).iterdir()}
        page = Template(sources["page.html"].read_text("utf-8")).substitute(
            title=html.escape(run.name),
            scene=json.dumps(scene, separators=(",", ":")),  # only numbers and base64
            script="\n".join(sources[name].read_text("utf-8") for name in ("shader.js", "page.js")),
        )
        partial.write_text(page, "utf-8", errors="replace")
    log.info("Wrote %s: %.1f MB", out, out.stat().st_size / 1e6)


def _view(run: Run) -> dict[str, Any]:
    """The first frame of the run's orbit, in the model's coordinates."""
    space, (camera, aim) = run.space, subject.orbit(run, 1)
    eye, target = space.points(torch.stack([camera.poses[0, :, 3], aim])).tolist()
    return {
        "eye": eye,
        "target": target,
        "up": (torch.tensor(space.rotation) @ torch.tensor(space.up)).tolist(),
        "focal": camera.intrinsics[0, :2].tolist(),
        "size": camera.sizes[0].tolist(),
        "background": space.background,
        "planes": run.crop.planes.tolist() if run.crop else [],
    }


def _inside(stored: dict[str, Tensor], crop: Crop) -> dict[str, Tensor] | None:
    """The part without the voxels that the box does not touch, if any are left."""
    whole, placement = Grid(stored["voxels"], stored["frame"]), stored.get("placement", torch.eye(3, 4))
    back = placement[:, :3].inverse()
    middles = (whole.points(whole.positions + 0.5) - placement[:, 3]) @ back.T
    reach = (crop.planes[:, :3] @ back).abs().sum(dim=1) / whole.frame[3] / 2
    kept = (middles @ crop.planes[:, :3].T + crop.planes[:, 3] > -reach).all(dim=1)
    if not kept.any():
        return None
    vertices = whole.voxels.corners[kept].unique()  # they stay sorted by position
    return stored | {"voxels": stored["voxels"][kept], "features": stored["features"][vertices]}


def _part(stored: dict[str, Tensor]) -> dict[str, Any]:
    grid, features, decoder = Grid(stored["voxels"], stored["frame"]), stored["features"], stored["decoder"]
    cells = torch.nn.functional.pad((-grid.voxels.cells).clamp(min=0).byte(), (0, 1) * 3, value=1)
    cells[(grid.vertices - grid.first).unbind(1)] += VERTEX
    placement, frame = stored.get("placement", torch.eye(3, 4)), grid.voxels.frame
    values = features / 127.5 - 1 if features.dtype == torch.uint8 else features.float()
    codes, first, bias = _quantized(values, decoder[rows.FIRST : rows.VIEW])
    width = decoder.shape[1]
    weights = {
        "linear": placement[:, :3] * frame[3],  # with `offset`, from the model's coordinates to cells
        "offset": (placement[:, 3] - frame[:3]) * frame[3],
        "first": first,
        "firstBias": decoder[rows.FIRST_BIAS] + bias,
        "second": decoder[rows.MIX + width :],  # empty for the wide decoder
        "secondBias": decoder[rows.SECOND_BIAS],
        "density": decoder[rows.HEADS + 3],
        "mix": decoder[rows.MIX : rows.MIX + width],
        "view": decoder[rows.VIEW : rows.VIEW + rows.CODE + 1],
        "colour": torch.nn.functional.pad(decoder[rows.HEADS : rows.HEADS + 3].T, (0, 1)),
        "headBias": decoder[rows.HEAD_BIAS, :4],
    }
    return {
        "shape": list(cells.shape),
        "cells": _deflated(cells),
        "features": _deflated(codes.T),  # each feature's bytes are alike, and compress best together
        **{name: tensor.tolist() for name, tensor in weights.items()},
    }


def _quantized(features: Tensor, first: Tensor) -> tuple[Tensor, Tensor, Tensor]:  # [P, 32], [32, W]
    """Signed bytes [P, 32] in place of the features, with the first layer and the bias that decode them.

    They are the principal components of that layer's output, all with one step. So the error is even where
    it matters, and the many small components take few values and compress well.
    """
    mean = features.mean(dim=0)
    hidden = (features - mean) @ first
    basis = torch.linalg.eigh(hidden.T.double() @ hidden.double()).eigenvectors[:, -rows.FEATURES :].float()
    components = hidden @ basis
    step = components.abs().max().clamp(min=1e-12) / LEVELS
    # The shader's texture gives a signed byte as a share of 127.
    return (components / step).round().char(), 127 * step * basis.T, mean @ first


def _deflated(values: Tensor) -> str:
    return base64.b64encode(zlib.compress(values.contiguous().numpy().tobytes())).decode()
