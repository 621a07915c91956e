"""Exchanging weights with nerf-pytorch, whose .tar is a pickled dictionary of tensors."""

import io
import logging
import math
import zipfile
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fastnerf.config import Config
from fastnerf.core import backend, files
from fastnerf.core.errors import UserError, check_range
from fastnerf.core.space import Space
from fastnerf.models.nerf import PaperNerf
from fastnerf.models.nerf.network import Layers, Network
from fastnerf.runs import check, identity
from fastnerf.runs import format as runs
from fastnerf.runs.run import Run
from fastnerf.scenes import Split, load_scene

log = logging.getLogger(__name__)
NETWORKS = ("network_fn_state_dict", "network_fine_state_dict")
SIGNATURE = (
    b"Exported by fastnerf"  # the comment of the zip archive that a checkpoint is; torch.load skips it
)
AS_NERF_PYTORCH_READS: dict[str, Any] = {"mask_meaning": "listed"}  # it knows no masks/ folder
CHECKED_PIXELS = 1024
LEAST_GAIN = 3.0  # dB over a flat colour; a network that is fed the wrong coordinates scores below one
MODULES = {str(index): f"pts_linears.{index}" for index in range(8)} | {
    "view": "views_linears.0",
    "feature": "feature_linear",
    "density": "alpha_linear",
    "colour": "rgb_linear",
    "output": "output_linear",
}


def import_checkpoint(
    checkpoint: Path | str,
    scene: Path | str,
    out: Path | str,
    near: float | None = None,
    far: float | None = None,
    unchecked: bool = False,
    **settings: Any,
) -> Run:
    """Make a run that renders what nerf-pytorch renders from `checkpoint`.

    The weights give the encodings and the number of networks. They do not give the sample counts, the
    background or the downscale, which `settings` take as `Config` fields, nor `near` and `far`. So a
    training view is rendered, and one that does not resemble its photo is refused, unless `unchecked`.
    """
    checkpoint, out = Path(checkpoint).expanduser(), Path(out).expanduser()
    runs.check_free(out)
    states = _read(checkpoint)
    settings = ({"space": "bounded"} if settings.get("box") else {}) | settings
    config = Config(**AS_NERF_PYTORCH_READS | settings | _architecture(checkpoint, states, settings))
    source = load_scene(Path(scene).expanduser(), config)
    space = _space(source.space, near, far)
    chosen = backend.choose(config.device, config.precision)
    size = int(source.splits["train"].cameras.sizes.max())
    config = PaperNerf.complete(replace(config, downscale=source.downscale), space, chosen, size)
    model = PaperNerf(config, space, check.checked(chosen, config, space, source.splits["train"].cameras))
    for network, state in zip(_networks(model), states):
        network.load_layers(_layers(checkpoint, state, network.layers()))
    cameras = {name: split.cameras for name, split in source.splits.items()}
    run = Run(model.to(chosen.device), cameras, Path(scene).expanduser().resolve(), out)
    if not unchecked:
        _check_picture(checkpoint, run, source.splits["train"])
    run.images = identity.of_scene(source)
    runs.create(out, run)
    log.info("Wrote %s. The checkpoint was taken to have been trained with %s", out, _flags(run))
    return run


def export_checkpoint(run: Run, out: Path | str) -> None:
    """Write a checkpoint that nerf-pytorch renders and trains on from, with a fresh optimiser."""
    out, model = Path(out).expanduser(), run.model
    if out.suffix != ".tar" or out.is_dir():
        raise UserError(f"Cannot write {out}: --out takes a file ending in .tar")
    if out.exists() and not _is_exported(out):
        raise UserError(f"{out} was not written by fastnerf, so it is not replaced. Give another --out.")
    if not isinstance(model, PaperNerf):
        raise UserError("nerf-pytorch can render only what --method nerf --recipe paper trains.")
    if run.space != _space(run.space, None, None):
        raise UserError(
            "This scene was moved or scaled for training, and nerf-pytorch would feed the network the file's "
            "own coordinates. Only Blender scenes of the usual size and forward-facing ones can be exported."
        )
    states = [_state(network.layers(), fine=run.config.fine_samples > 0) for network in _networks(model)]
    optimiser = torch.optim.Adam([tensor for state in states for tensor in state.values()], lr=5e-4)
    contents = {"global_step": run.step, "optimizer_state_dict": optimiser.state_dict()}
    buffer = io.BytesIO()  # torch.save reports a full disk as an internal error
    torch.save(contents | dict(zip(NETWORKS, states)), buffer)
    with zipfile.ZipFile(buffer, "a") as archive:
        archive.comment = SIGNATURE
    with files.atomic(out) as partial:
        partial.write_bytes(buffer.getbuffer())
    log.info("Wrote %s. Give nerf-pytorch %s", out, _flags(run))
    if not run.config.pixel_corners:
        log.info("It shoots rays through pixel corners, so its pictures will be half a pixel off this run's.")


def _is_exported(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.comment == SIGNATURE
    except zipfile.BadZipFile:
        return False


def _check_picture(checkpoint: Path, run: Run, train: Split) -> None:
    """Refuse weights that draw a sample of a training view's pixels little better than its mean colour."""
    index = len(train) // 2
    image = train.image(index)
    pixel = torch.randperm(image[..., 0].numel(), generator=torch.Generator().manual_seed(0))[:CHECKED_PIXELS]
    rgba, width = image.flatten(0, 1)[pixel], image.shape[1]
    truth = rgba[:, :3] + (1 - rgba[:, 3:]) * torch.tensor(run.space.background)
    xy = torch.stack([pixel % width, pixel // width], dim=1) + 0.5
    drawn = run.render_rays(*train.cameras.rays(torch.tensor([index]), xy)).rgb
    score, flat = (-10 * math.log10((x - truth).square().mean() + 1e-10) for x in (drawn, truth.mean(dim=0)))
    if score < flat + LEAST_GAIN:
        raise UserError(
            f"{checkpoint} does not draw this scene: it scores {score:.1f} dB on {train.names[index]}, and a "
            f"flat colour {flat:.1f} dB. It was taken to have been trained with {_flags(run)}. Check "
            "--scene, --background, --near and --far; spherify and no_ndc are not supported. "
            "For a checkpoint that has barely been trained, add --unchecked."
        )
    log.info("It scores %.1f dB on %d pixels of %s.", score, len(pixel), train.names[index])


def _networks(model: PaperNerf) -> list[Network]:
    return [module for module in model.networks if isinstance(module, Network)]


def _read(checkpoint: Path) -> list[dict[str, Tensor]]:
    if not checkpoint.is_file():
        raise UserError(f"There is no file {checkpoint}. nerf-pytorch saves to logs/NAME/NNNNNN.tar.")
    try:
        contents = torch.load(checkpoint, map_location="cpu", weights_only=True)
    except Exception as error:  # damage surfaces as almost any type
        raise UserError(
            f"{checkpoint} is damaged, or holds more than tensors and numbers ({type(error).__name__}). "
            "It must be a .tar from nerf-pytorch; other pickles are refused because they can run code."
        ) from error
    if not isinstance(contents, dict) or contents.get(NETWORKS[0]) is None:
        raise UserError(f"{checkpoint} is not from nerf-pytorch: it has no {NETWORKS[0]}")
    states = [contents[name] for name in NETWORKS if contents.get(name) is not None]
    if not all(isinstance(s, dict) and all(isinstance(t, Tensor) for t in s.values()) for s in states):
        raise UserError(f"{checkpoint} is not from nerf-pytorch: its networks are not tensors by name")
    return states


def _architecture(checkpoint: Path, states: list[dict[str, Tensor]], settings: dict) -> dict[str, Any]:
    """The settings that the weights imply. `_layers` refuses any shape that then fails to fit."""

    def frequencies(module: str, other_inputs: int) -> int:
        weight = states[0].get(f"{module}.weight", torch.empty(0))
        return min(max((weight.shape[1] - other_inputs - 3) // 6, 0), 16) if weight.dim() == 2 else 0

    found: dict[str, Any] = {"recipe": "paper", "pixel_corners": True}
    found |= {"pos_freqs": frequencies(MODULES["0"], 0), "view_dirs": "rgb_linear.weight" in states[0]}
    if found["view_dirs"]:
        found["dir_freqs"] = frequencies(MODULES["view"], 256)
    if len(states) == 1:
        found["fine_samples"] = 0
    elif settings.get("fine_samples") == 0:
        raise UserError(f"{checkpoint} has a fine network, so --fine-samples must be above 0")
    return found


def _space(space: Space, near: float | None, far: float | None) -> Space:
    """The space that nerf-pytorch would train this scene in."""
    if space.kind == "forward":
        if (near, far) != (None, None):
            raise UserError("--near and --far have no effect on a forward-facing scene")
        return space
    if space.kind == "unbounded":
        raise UserError(
            "nerf-pytorch has no unbounded space. It exchanges objects in the scene's own coordinates "
            "(--space bounded) and forward-facing scenes in NDC."
        )
    near, far = space.near if near is None else near, space.far if far is None else far
    check_range("--near", near, 0.0, 1e9)
    check_range("--far", far, near + 1e-6, 1e9)
    corners = space.to_scene(list(product(*zip(space.lower, space.upper))))
    lower, upper = tuple(corners.min(axis=0).tolist()), tuple(corners.max(axis=0).tolist())
    return Space(lower=lower, upper=upper, near=near, far=far, up=space.up, background=space.background)


def _layers(checkpoint: Path, state: dict[str, Tensor], template: Layers) -> Layers:
    layers = {}
    for name, (weight, bias) in template.items():
        found = []
        for key, shape in (
            (f"{MODULES[name]}.weight", weight.T.shape),
            (f"{MODULES[name]}.bias", bias.shape),
        ):
            tensor = state.get(key, torch.empty(0))
            if name == "output" and tensor.shape[:1] == (5,):  # the fifth output is never used
                tensor = tensor[:4]
            if tensor.shape != shape or "pts_linears.8.weight" in state:
                raise UserError(
                    f"{checkpoint} is not NeRF's network of 8 layers, 256 wide: it has "
                    f"{sum(str(k).startswith('pts_linears') for k in state) // 2} layers, and {key} is "
                    f"{list(tensor.shape)} for an expected {list(shape)}"
                )
            if not tensor.isfinite().all():
                raise UserError(f"{key} in {checkpoint} is not finite. Try an earlier checkpoint.")
            found.append(tensor.float())
        layers[name] = found[0].T, found[1]
    return layers


def _state(layers: Layers, fine: bool) -> dict[str, Tensor]:
    if (
        "output" in layers
    ):  # nerf-pytorch builds a view layer, and with two networks an output, that it ignores
        weight, bias = (torch.nn.functional.pad(x, (0, int(fine))) for x in layers["output"])
        layers = layers | {"output": (weight, bias), "view": (torch.zeros(256, 128), torch.zeros(128))}
    return {
        f"{module}.{part}": tensor.detach().t().cpu().clone(memory_format=torch.contiguous_format)
        for name, module in MODULES.items()
        if name in layers
        for part, tensor in zip(("weight", "bias"), layers[name])
    }


def _flags(run: Run) -> str:
    config, space = run.config, run.space
    flags = f"--N_samples {config.coarse_samples} --N_importance {config.fine_samples}"
    flags += f" --multires {config.pos_freqs}"
    flags += f" --use_viewdirs --multires_views {config.dir_freqs}" * config.view_dirs
    flags += " --white_bkgd" * (space.background == (1, 1, 1))
    return flags + (", in NDC" if space.kind == "forward" else f", near {space.near:g} and far {space.far:g}")
