"""The commands that fetch, make and examine scenes."""

from pathlib import Path

from tyro.conf import Positional

from fastnerf.config import SceneConfig


def inspect(
    scene: Positional[Path | None] = None,
    json: bool = False,
    draw: Path | None = None,
    config: SceneConfig = SceneConfig(),  # noqa: B008 (frozen)
) -> None:
    """Show what is read from a scene and decided about it, and the memory that it needs.

    Args:
        scene: A scene folder. By default, the built-in scene.
        json: Print JSON.
        draw: A PNG file for a drawing of the cameras and bounds.
    """
    from fastnerf.outputs import inspection

    result = inspection.inspect(scene, config, draw)
    print(result.json() if json else result)


def poses(source: Positional[Path], out: Path, frames: int | None = None, masks: Path | None = None) -> None:
    """Estimate camera poses for plain photos or a video, and save them as a scene.

    Args:
        source: A folder of photos, or a video.
        out: A new folder for the scene, which gets its own copy of the images.
        frames: How many frames to take from a video. By default, 100.
        masks: A folder of masks, zero where nothing is to be matched. By default, masks/ beside the photos.
    """
    from fastnerf.scenes.sfm import estimate_poses

    estimate_poses(source, out, frames, masks)
    print(out)


def download(scene: Positional[str], data: Path = Path("data")) -> None:
    """Fetch one of the NeRF paper's scenes, and print its folder.

    Args:
        scene: chair, drums, ficus, hotdog, lego, materials, mic or ship (synthetic); or fern, flower,
            fortress, horns, leaves, orchids, room or trex (forward-facing).
        data: The folder that holds nerf_synthetic/ and nerf_llff_data/.
    """
    from fastnerf.scenes.download import download

    print(download(scene, data))


COMMANDS: dict = {"inspect": inspect, "poses": poses, "download": download}
