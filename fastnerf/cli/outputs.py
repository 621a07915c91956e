"""The commands that use a trained run."""

from pathlib import Path
from typing import Annotated, Literal

from tyro.conf import Positional, arg

from fastnerf.config import Box, Precision
from fastnerf.core.errors import UserError

Device = Annotated[str, arg(help="auto, cpu, cuda or cuda:N.")]
Operands = Annotated[Precision, arg(help="Operands of matrix products; auto takes the fastest.")]
Cropping = Annotated[
    Box | Literal["saved", "none"],
    arg(help="Keep only a box, along the axes that inspect --draw shows; saved is the viewer's, if any."),
]


def evaluate(
    run: Positional[Path],
    views: int | None = None,
    split: str = "test",
    scene: Path | None = None,
    lpips: bool = False,
    save: Path | None = None,
    json: bool = False,
    device: Device = "auto",
    precision: Operands = "auto",
) -> None:
    """Score a run on held-out views.

    Args:
        run: A run folder.
        views: Score at most this many views, evenly spaced. By default, all.
        split: test, val or train.
        scene: Where the run's scene is now, if it has moved.
        lpips: Add LPIPS on VGG, whose weights are downloaded on first use.
        save: A folder for each render and its error map.
        json: Print JSON.
    """
    from fastnerf.core import distributed
    from fastnerf.outputs import evaluation
    from fastnerf.runs import format as runs

    scores = evaluation.evaluate(runs.load(run, device, precision), views, split, scene, lpips, save)
    distributed.on_first(lambda: print(scores.json() if json else scores))


def render(
    run: Positional[Path],
    out: Path,
    path: str = "auto",
    frames: int | None = None,
    width: int | None = None,
    height: int | None = None,
    fps: float = 30,
    depth: bool = False,
    opacity: bool = False,
    alpha: bool = False,
    crop: Cropping = "saved",
    target: tuple[float, float, float] | None = None,
    radius: float | None = None,
    elevation: float | None = None,
    device: Device = "auto",
    precision: Operands = "auto",
) -> None:
    """Render a video or frames along a camera path.

    Args:
        run: A run folder.
        out: An .mp4, a .gif, one .png, or a new folder for PNG frames.
        path: orbit, spiral, train, val, test or a transforms-style JSON; auto suits the scene.
        frames: 120 for an orbit or spiral. A split is thinned to this many, and a JSON interpolated.
        width: In pixels. By default the cameras' own; one side alone keeps their shape.
        height: In pixels.
        fps: Frames a second.
        depth: Also write depth: coloured, and as .npy in the scene's units.
        opacity: Also write opacity.
        alpha: Leave the background of PNG frames transparent.
        target: What an orbit looks at, in the scene's coordinates. By default, the subject.
        radius: An orbit's distance from it, in the scene's units. By default, the training cameras'.
        elevation: An orbit's angle above it, in degrees. By default, the training cameras'.
    """
    from fastnerf.outputs import rendering
    from fastnerf.runs import format as runs

    options = path, frames, width, height, fps, depth, opacity, alpha, crop, target, radius, elevation
    rendering.render(runs.load(run, device, precision), out, *options)


def view(
    run: Positional[Path],
    host: str = "127.0.0.1",
    port: int = 8080,
    device: Device = "auto",
    precision: Operands = "auto",
) -> None:
    """Explore a run in the browser.

    Args:
        run: A run folder.
        host: The address to listen on. There is no password, so prefer an SSH tunnel to changing this.
        port: If it is busy, the next free one.
    """
    from fastnerf import viewer
    from fastnerf.runs import format as runs

    viewer.view(runs.load(run, device, precision), host, port)


def mesh(
    run: Positional[Path],
    out: Path,
    resolution: int | None = None,
    box: Box | None = None,
    level: float | None = None,
    crop: Cropping = "saved",
    triangles: int = 100_000,
    texture: bool = False,
    upright: bool = False,
    points: int | None = None,
    device: Device = "auto",
    precision: Operands = "auto",
) -> None:
    """Extract a coloured mesh of the subject, or a point cloud.

    Args:
        run: A run folder.
        out: A .ply, .obj, .glb or .stl.
        resolution: Grid cells along the box's longest side: 384 on a GPU and 160 on a CPU.
        box: Lowest corner then highest, along the scene's axes. By default the crop, or around the subject.
        level: Take the surface where density has this value, instead of fusing depth maps. Lower is fuller.
        triangles: Simplify to at most this many.
        texture: Bake the colours into a texture, for a .glb or an .obj.
        upright: Centre it on the origin and stand it up, instead of keeping the scene's coordinates.
        points: Write this many coloured points on the surface to a .ply, instead of triangles.
    """
    from fastnerf.outputs import meshing
    from fastnerf.runs import format as runs

    options = resolution, box, level, crop, triangles, texture, upright, points
    meshing.mesh(runs.load(run, device, precision), out, *options)


def import_checkpoint(
    checkpoint: Positional[Path],
    scene: Path,
    out: Path,
    coarse_samples: int = 64,
    fine_samples: int = 128,
    near: float | None = None,
    far: float | None = None,
    downscale: int | None = None,
    background: Literal["auto", "white", "black"] = "auto",
    space: Literal["auto", "bounded", "forward"] = "auto",
    unchecked: bool = False,
) -> None:
    """Make a run from a nerf-pytorch checkpoint.

    Args:
        checkpoint: Its NNNNNN.tar.
        scene: The scene that it was trained on.
        out: The new run folder.
        coarse_samples: Its N_samples.
        fine_samples: Its N_importance, if it has a fine network.
        near: Its nearest depth. By default the scene's: 2 for Blender.
        far: Its farthest depth. By default the scene's: 6 for Blender.
        downscale: The size to score and render at: 2 for its half_res, or its factor for LLFF.
        background: white if it used white_bkgd; auto follows the layout.
        space: forward if it used NDC; auto decides from the geometry.
        unchecked: Accept weights that do not draw the scene's photos, such as barely trained ones.
    """
    from fastnerf.outputs import nerf_pytorch

    nerf_pytorch.import_checkpoint(
        checkpoint,
        scene,
        out,
        near,
        far,
        unchecked,
        coarse_samples=coarse_samples,
        fine_samples=fine_samples,
        downscale=downscale,
        background=background,
        space=space,
    )


def export(run: Positional[Path], out: Path, crop: Cropping = "saved") -> None:
    """Write a run as a web page, or as a nerf-pytorch checkpoint.

    Args:
        run: A run folder.
        out: An .html for a DIVeR run, or a .tar for one of NeRF's --recipe paper.
    """
    from fastnerf.outputs import nerf_pytorch, page
    from fastnerf.runs import format as runs

    if out.suffix.lower() == ".html":
        page.export_page(runs.load(run, "cpu", "fp32"), out, crop)
    elif out.suffix.lower() != ".tar":
        raise UserError(f"Cannot write {out}: --out takes a file ending in .html or .tar")
    elif not isinstance(crop, str):
        raise UserError("A checkpoint is a whole network, so --crop has an effect only on an .html")
    else:
        nerf_pytorch.export_checkpoint(runs.load(run, "cpu", "fp32"), out)


COMMANDS: dict = {
    "eval": evaluate,
    "render": render,
    "view": view,
    "mesh": mesh,
    "import": import_checkpoint,
    "export": export,
}
