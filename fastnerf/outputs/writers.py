"""Writers that take frames one at a time and keep none, so that memory is flat in their number."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import imageio.v2 as imageio
import numpy as np
from PIL import GifImagePlugin, Image

from fastnerf.core import files
from fastnerf.core.errors import UserError, require

Write = Callable[[np.ndarray], None]
H264 = (
    "-preset veryfast -tune zerolatency -crf 20 "  # zerolatency stops x264 from holding frames
    "-movflags +faststart "  # the index goes first, so that a browser plays while it downloads
    # Players guess whatever is not stated. The pixels are sRGB, which has BT.709's primaries.
    "-vf scale=out_color_matrix=bt709:out_range=tv,"
    "setparams=range=tv:colorspace=bt709:color_primaries=bt709:color_trc=iec61966-2-1"
)


@contextmanager
def mp4(path: Path, fps: float) -> Iterator[Write]:
    """H.264 in 4:2:0, which plays everywhere but needs even sides: an odd one repeats its last line."""
    require("imageio_ffmpeg", "video")  # brings its own ffmpeg
    plugin: Any = "FFMPEG"
    options: dict[str, Any] = {"quality": None, "macro_block_size": 1, "ffmpeg_log_level": "error"}

    @contextmanager
    def briefly() -> Iterator[None]:  # imageio's messages quote the whole command and log
        try:
            yield
        except OSError as error:
            raise UserError(f"Cannot write {path}: ffmpeg stopped early. Is the disk full?") from error

    def write(frame: np.ndarray) -> None:
        with briefly():
            writer.append_data(np.pad(frame, [(0, side % 2) for side in frame.shape[:2]] + [(0, 0)], "edge"))

    with files.atomic(path.absolute()) as partial:
        with imageio.get_writer(partial, plugin, fps=fps, output_params=H264.split(), **options) as writer:
            yield write
        # imageio ignores ffmpeg's exit status. The index is written last, so a file cut short fails to open.
        with briefly():
            imageio.get_reader(partial, plugin).close()


@contextmanager
def gif(path: Path, fps: float) -> Iterator[Write]:
    """A looping GIF with a palette per frame. imageio's own GIF writer holds every frame until the end."""
    with files.atomic(path) as partial, partial.open("wb") as file:

        def write(frame: np.ndarray) -> None:
            image = Image.fromarray(frame).quantize()
            if file.tell() == 0:
                file.writelines(GifImagePlugin.getheader(image.copy(), info={"loop": 0})[0])
            delay = 10 * max(2, round(100 / fps))  # browsers slow down anything below two hundredths
            blocks = GifImagePlugin.getdata(image, duration=delay, include_color_table=True)
            file.writelines(blocks)
            blocks.clear()  # Pillow leaves the list in a reference cycle

        yield write
        file.write(b";")


@contextmanager
def npy(path: Path, shape: tuple[int, ...]) -> Iterator[Write]:
    """A float32 array of `shape`, from its slices along the first axis."""
    with files.atomic(path) as partial, partial.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
        yield lambda frame: frame.astype("<f4").tofile(file)


@contextmanager
def still(path: Path) -> Iterator[Write]:
    """One frame."""
    with files.atomic(path) as partial:
        yield lambda frame: _save(partial, frame)


def numbered(folder: Path, ending: str, count: int) -> Write:
    """A file per frame, such as 0007-depth.png, in a folder that the caller makes."""
    names = (f"{index:0{max(4, len(str(count - 1)))}}{ending}" for index in range(count))
    return lambda frame: _save(folder / next(names), frame)


def _save(path: Path, frame: np.ndarray) -> None:
    if path.suffix == ".npy":
        np.save(path, frame)
    else:
        imageio.imwrite(path, frame)
