"""Image files: finding them and their reduced copies, reading headers, and decoding at a given size."""

import math
import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Sized
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image
from pillow_heif import register_heif_opener

from fastnerf.core.errors import UserError

Size = tuple[int, int]  # width, height
MAX_THREADS = 16  # each holds one decoded image
MAX_IMAGES = 50_000
MAX_PIXELS = 160_000_000  # in one image
SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".tif", ".tiff", ".bmp", ".ppm", ".pgm", ".heic", ".heif")
# Listed like any other image, so that they get a message instead of going unnoticed.
FOREIGN_SUFFIXES = (".exr", ".dng", ".cr2", ".cr3", ".nef", ".arw")
COMPANION = re.compile(r"(^|[_.-])(masks?|depths?|conf|confidence|normals?)($|[_.\d-])", re.IGNORECASE)
FORMATS = ("PNG", "JPEG", "WEBP", "TIFF", "BMP", "PPM", "HEIF")


class Header(NamedTuple):
    size: Size
    orientation: int  # the EXIF tag; pixels are always used as stored
    camera: str  # the EXIF model and focal length
    ordinary: bool  # a JPEG or PNG that any library reads alike


@dataclass(frozen=True, eq=False)
class ImageFile:
    path: Path

    @cached_property
    def header(self) -> Header:
        with self._open() as image:
            # Without that guard, Pillow decodes a whole PNG to look for a trailing tag.
            exif = image.getexif() if "exif" in image.info else Image.Exif()
            focal = exif.get_ifd(ExifTags.IFD.Exif).get(ExifTags.Base.FocalLength)
            suffixes = {"JPEG": (".jpg", ".jpeg"), "MPO": (".jpg", ".jpeg"), "PNG": (".png",)}.get(
                image.format or "", ()
            )
            return Header(
                size=image.size,
                orientation=exif.get(ExifTags.Base.Orientation, 1),
                camera=f"{exif.get(ExifTags.Base.Model)} {focal}",
                ordinary=self.path.suffix.lower() in suffixes and image.mode in ("L", "RGB", "RGBA"),
            )

    @property
    def parts(self) -> "list[ImageFile]":
        """The files that its pixels come from."""
        return [self]

    def exif(self) -> bytes:
        with self._open() as image:
            return image.info.get("exif", b"")

    def bytes(self, size: Size) -> np.ndarray:  # [H, W, 4] uint8 straight RGBA
        with self._open() as image:
            # JPEG decodes straight to box averages of 2, 4 or 8 pixels, many times faster.
            (across, spare_x), (down, spare_y) = divmod(image.width, size[0]), divmod(image.height, size[1])
            factor = 1 if spare_x or spare_y else math.gcd(across, down, 8)
            image.draft(None, (image.width // factor, image.height // factor))
            small = _eight_bit(image).resize(size, Image.Resampling.BOX)
            return np.asarray(small if small.mode == "RGBA" else small.convert("RGBA"))

    def floats(self, size: Size) -> np.ndarray:  # [H, W, 4] float32 premultiplied
        with self._open() as image:
            planes = [np.asarray(band, np.float32) / 255 for band in _eight_bit(image).split()]
        if len(planes) == 3:
            return np.dstack([*(_average(plane, size) for plane in planes), np.ones(size[::-1], np.float32)])
        planes = [*(plane * planes[3] for plane in planes[:3]), planes[3]]
        return np.dstack([_average(plane, size) for plane in planes])

    def thumbnail(self, size: Size) -> np.ndarray:  # [H, W, 4] uint8 premultiplied
        """Quicker than `floats`, and not as exact."""
        with self._open() as image:
            _, box = image.draft(None, size) or (None, None)
            image = _eight_bit(image)
            if image.mode == "RGB":
                return np.asarray(image.resize(size, Image.Resampling.BOX, box).convert("RGBA"))
            return np.asarray(image.convert("RGBa").resize(size, Image.Resampling.BOX, box))

    def numbers(self) -> np.ndarray:  # [H, W] or [H, W, channels], as stored
        with self._open() as image:
            return np.asarray(image)

    def nonzero(self) -> np.ndarray:  # [H, W] bool
        return self._levels() > 0

    def matte(self, size: Size) -> Image.Image:
        """A mask as alpha: its grey levels if they reach white, and else whether it is nonzero."""
        levels = self._levels()
        alpha = levels if levels.dtype == np.uint8 and levels.max() == 255 else (levels > 0) * np.uint8(255)
        return Image.fromarray(alpha).resize(size, Image.Resampling.BOX)

    def _levels(self) -> np.ndarray:  # [H, W]
        with self._open() as image:
            if image.mode in ("RGBA", "LA") and image.getextrema()[-1] != (255, 255):
                return np.asarray(image.getchannel("A"))
            grey = len(image.getbands()) == 1 and image.mode != "P"
            values = np.asarray(image) if grey else np.asarray(image.convert("RGB")).max(axis=2)
            # JPEG rings around every edge, so its zeros are not exact.
            return values > 127 if image.format == "JPEG" else values

    @contextmanager
    def _open(self) -> Iterator[Image.Image]:
        limit = f"{self.path} has more than the limit of {MAX_PIXELS:,} pixels. Reduce it first."
        try:
            with Image.open(self.path, formats=FORMATS) as image:
                if image.width * image.height > MAX_PIXELS:
                    raise UserError(limit)
                yield image
        except Image.DecompressionBombError as error:
            raise UserError(limit) from error
        except (OSError, SyntaxError, ValueError, EOFError, RuntimeError) as error:
            raise UserError(
                f"Cannot read {self.path} as an image ({self._diagnosis(error)}). "
                "Replace it, or convert it to JPEG or PNG."
            ) from error

    def _diagnosis(self, error: Exception) -> str:
        if not isinstance(error, Image.UnidentifiedImageError):
            return getattr(error, "strerror", None) or str(error)
        kind = self.path.suffix[1:].upper()
        return f"not valid {kind}" if self.path.suffix.lower() in SUFFIXES else f"{kind} is not supported"


register_heif_opener(thumbnails=False)
# MAX_PIXELS is the limit here; Pillow's warning starts lower, within the range of phone cameras.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


@dataclass(frozen=True, eq=False)
class Photo:
    """One picture, on disk at one or more sizes."""

    copies: dict[int, ImageFile]  # by downscale

    @property
    def finest(self) -> int:
        return min(self.copies)

    @property
    def largest(self) -> ImageFile:
        return self.copies[self.finest]

    def size(self, full: Size, downscale: int) -> Size:
        """The size at a downscale: that of a stored copy, however it was rounded, if there is one."""
        if downscale not in self.copies:
            return reduced_size(full, downscale)
        check_size(self.copies[downscale], full, downscale)
        return self.copies[downscale].header.size

    def source(self, downscale: int) -> ImageFile:
        """The smallest copy that box-averages evenly to a downscale, or else the largest."""
        return self.copies[max((k for k in self.copies if downscale % k == 0), default=self.finest)]


class Folders:
    """Finds photos under a scene's root, listing each folder once."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._indexes: dict[Path, tuple[dict[str, Path], dict[Path, int]]] = {}
        self._files: dict[Path, list[Path]] = {}
        self._reduced: dict[Path, dict[int, Path]] = {}

    def find(self, path: Path) -> Photo | None:
        """The image at `path`, whose extension may be missing or wrong, with its copies in `FOLDER_N/`."""
        original = self._named(path)
        copies = {1: original} if original else {}
        top = self.root / path.relative_to(self.root).parts[0] if self.root in path.parents else path
        top = path.parent if top == path else top
        for factor, folder in self.reduced(top).items():
            twin = folder / path.relative_to(top)
            if copy := self._named(twin) or self._by_order(original, twin.parent):
                copies[factor] = copy
        return Photo({k: ImageFile(file) for k, file in copies.items()}) if copies else None

    def reduced(self, folder: Path) -> dict[int, Path]:
        """The folders of reduced copies beside `folder`, by downscale."""
        if folder not in self._reduced:
            pattern = re.compile(re.escape(folder.name) + r"_([2-9]|[1-9]\d+)")
            inside = self.root in folder.parents and folder.parent.is_dir()
            matches = [pattern.fullmatch(other.name) for other in folder.parent.iterdir()] if inside else []
            self._reduced[folder] = {int(match[1]): folder.parent / match[0] for match in matches if match}
        return self._reduced[folder]

    def files(self, folder: Path) -> list[Path]:
        if folder not in self._files:
            self._files[folder] = list_images(folder)
        return self._files[folder]

    def _index(self, folder: Path) -> tuple[dict[str, Path], dict[Path, int]]:
        if folder not in self._indexes:
            files = self.files(folder)
            names = {file.stem: file for file in files} | {file.name: file for file in files}
            self._indexes[folder] = names, {file: position for position, file in enumerate(files)}
        return self._indexes[folder]

    def _named(self, path: Path) -> Path | None:
        names = self._index(path.parent)[0]
        found = names.get(path.name) or (names.get(path.stem) if is_image(path) else None)
        return found or (path if path.is_file() else None)

    def _by_order(self, original: Path | None, folder: Path) -> Path | None:
        """A renamed copy: the one at the same place in a folder of as many images."""
        if original is None or len(self.files(folder)) != len(self.files(original.parent)):
            return None
        position = self._index(original.parent)[1].get(original)
        return None if position is None else self.files(folder)[position]


def in_threads[T](work: Callable[[int], T], indices: Iterable[int]) -> list[T]:
    with ThreadPoolExecutor(min(os.cpu_count() or 1, MAX_THREADS)) as pool:
        return list(pool.map(work, indices))


def is_image(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES + FOREIGN_SUFFIXES and not path.name.startswith(".")


def list_images(folder: Path) -> list[Path]:
    """The images directly in a folder, in plain string order."""
    files = [file for file in folder.iterdir() if is_image(file)] if folder.is_dir() else []
    check_count(files, folder)
    return sorted(files, key=lambda file: file.name)


def photos_under(folder: Path, depth: int = 2) -> list[Path]:
    """The photos in a folder or, if it has hardly any, in its subfolders; not their masks or depth maps."""
    photos = [file for file in list_images(folder) if not COMPANION.search(file.stem)] or list_images(folder)
    if len(photos) >= 3 or not depth or not folder.is_dir():
        return photos
    inner = [
        path for path in sorted(folder.iterdir()) if os.access(path, os.R_OK | os.X_OK) and path.is_dir()
    ]
    inner = [path for path in inner if not (COMPANION.search(path.name) or path.name.startswith("."))]
    inner = [path for path in inner if not re.fullmatch(r"images_\d+", path.name)]
    nested = [photo for path in inner for photo in photos_under(path, depth - 1)]
    check_count(nested, folder)
    return nested if len(nested) > len(photos) else photos


def photo_names(photos: list[Path]) -> list[str]:
    """Their paths from the folder that holds them all."""
    top = os.path.commonpath([photo.parent for photo in photos] or [Path()])
    return [photo.relative_to(top).as_posix() for photo in photos]


def check_count(items: Sized, where: Path) -> None:
    if len(items) > MAX_IMAGES:
        raise UserError(f"{where} holds {len(items):,} views; the limit is {MAX_IMAGES:,}. Use a subset.")


def check_size(file: ImageFile, full: Size, downscale: int) -> None:
    """Refuse a file that is not the size its camera describes, at a downscale rounded either way."""
    size = file.header.size
    if fits(size, full, downscale):
        return
    expected = "{}×{}".format(*reduced_size(full, downscale))
    advice = "Use the images that the poses were computed from, or correct the camera's size."
    if fits(size, full[::-1], downscale):
        advice = (
            f"Width and height are swapped, and its EXIF orientation is {file.header.orientation}. Poses "
            "describe stored pixels: use the files that they were computed from, without rotating them."
        )
    raise UserError(f"{file.path} is {size[0]}×{size[1]}, but its camera describes {expected}. {advice}")


def fits(size: Size, full: Size, downscale: int) -> bool:
    return all(abs(side - whole / downscale) < 1 for side, whole in zip(size, full))


def reduced_size(full: Size, downscale: int) -> Size:
    return max(full[0] // downscale, 1), max(full[1] // downscale, 1)


def reduce_mask(used: np.ndarray, size: Size) -> np.ndarray:
    """A reduced pixel is used only if every pixel under it is."""
    return _average((~used).astype(np.float32), size) == 0


def _average(plane: np.ndarray, size: Size) -> np.ndarray:
    return np.asarray(Image.fromarray(plane).resize(size, Image.Resampling.BOX))


def _eight_bit(image: Image.Image) -> Image.Image:
    """RGB, or RGBA if there is transparency."""
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion clips these instead of scaling them
        white = 1 if image.mode == "F" else 65535
        image = Image.fromarray((np.asarray(image) * (255 / white)).round().clip(0, 255).astype(np.uint8))
    mode = "RGBA" if image.has_transparency_data else "RGB"
    return image if image.mode == mode else image.convert(mode)
