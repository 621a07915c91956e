"""A DIVeR run as one web page, drawn with WebGL2. P counts vertices, and W is the decoder's width."""

import base64
import html
import json
import logging
import zlib
from dataclasses import replace
from importlib import resources
from pathlib import Path
from string import Template
from typing import Any

import torch
from torch import Tensor

from fastnerf.core import files
from fastnerf.core.backend import Backend
from fastnerf.core.errors import UserError
from fastnerf.core.space import Space
from fastnerf.models.diver.part import Part, unpack
from fastnerf.outputs import cropping, subject
from fastnerf.runs.run import Run
from fastnerf_kernels.diver import contraction_torch as contraction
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
        parts = [part.without_ndc(run.space) for part in unpack(tensors, Backend(torch.device("cpu")))]
        # The page's rays are straight, so it has no NDC.
        space = replace(run.space, kind="bounded") if run.space.kind == "forward" else run.space
        planes = replace(run.crop, space=space).planes if run.crop else torch.empty(0, 4)
        if run.crop:
            parts = [part.only(kept) for part in parts if (kept := _touched(part, planes)).any()]
        if not parts:
            raise UserError(f"Nothing of the run lies within {run.crop}")
        scene = {"parts": list(map(_part, parts)), "planes": planes.tolist(), **_view(run, space)}
        sources = {file.name: file for file in resources.files(__name__).iterdir()}
        page = Template(sources["page.html"].read_text("utf-8")).substitute(
            title=html.escape(run.name),
            scene=json.dumps(scene, separators=(",", ":")),  # only numbers and base64
            script="\n".join(sources[name].read_text("utf-8") for name in ("shader.js", "page.js")),
        )
        partial.write_text(page, "utf-8", errors="replace")
    log.info("Wrote %s: %.1f MB", out, out.stat().st_size / 1e6)


def _view(run: Run, space: Space) -> dict[str, Any]:
    """The first frame of the run's orbit, in the model's coordinates."""
    camera, aim = subject.orbit(run, 1)
    eye, target = space.points(torch.stack([camera.poses[0, :, 3], aim])).tolist()
    return {
        "eye": eye,
        "target": target,
        "up": (torch.tensor(space.rotation) @ torch.tensor(space.up)).tolist(),
        "focal": camera.intrinsics[0, :2].tolist(),
        "size": camera.sizes[0].tolist(),
        "background": space.background,
        "near": space.near * space.scale * (space.kind == "unbounded"),
        "contraction": [contraction.ARM, contraction.HORIZON, contraction.GAP],
    }


def _touched(part: Part, planes: Tensor) -> Tensor:  # [6, 4] -> [V] bool
    """The voxels that do not lie wholly outside any one plane."""
    inside = part.points(part.grid.vertices) @ planes[:, :3].T + planes[:, 3] > 0
    return inside[part.grid.voxels.corners].any(dim=1).all(dim=1)


def _part(part: Part) -> dict[str, Any]:
    grid, decoder = part.grid, part.decoder
    cells = torch.nn.functional.pad((-grid.voxels.cells).clamp(min=0).byte(), (0, 1) * 3, value=1)
    cells[(grid.vertices - grid.first).unbind(1)] += VERTEX
    placement = torch.eye(3, 4) if part.placement is None else part.placement
    codes, first, bias = _quantized(part.values(), decoder[rows.FIRST : rows.VIEW])
    width = decoder.shape[1]
    weights = {
        "linear": placement[:, :3],
        "offset": placement[:, 3],
        "stretch": torch.tensor(part.warp.stretch),
        "frame": grid.voxels.frame,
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
        "contracted": part.warp.contracted,
        "smooth": [rows.STEEPNESS, rows.HAZE, rows.SOLID] if part.smooth else [],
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
