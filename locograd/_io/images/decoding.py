"""Decodes one image file into upright RGB pixels of a given size."""

import io
from functools import cache
from typing import Any

import numpy as np

from locograd._backends.namespace import Array
from locograd._base.extras import require

# Pillow goes by a file's content, and would hand one that holds PostScript to another program.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF", "JPEG2000")
SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".jp2"),
)
UNREADABLE_SUFFIXES = (".heic", ".heif", ".jxl")
_ORIENTATION = 0x0112
_UPRIGHT = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}


def pillow(module: str = "Image") -> Any:
    return require(f"PIL.{module}", "images", "from_images")


@cache
def _formats() -> tuple[str, ...]:
    """Those that this Pillow has."""
    pillow().init()
    return tuple(name for name in _FORMATS if name in pillow().OPEN)


def decode(content: bytes, height: int, width: int, *, crop: bool) -> Array:
    """uint8 values of shape (3, height, width)."""
    library = pillow()
    try:
        image = library.open(io.BytesIO(content), formats=_formats())
    except library.UnidentifiedImageError:
        raise ValueError("it is in no known image format" if content else "it is empty") from None
    image.load()
    turn, image = _turn_of(image), _as_rgb(image)
    if turn:
        image = image.transpose(library.Transpose[turn])
    size, bilinear = (width, height), library.Resampling.BILINEAR
    image = pillow("ImageOps").fit(image, size, bilinear) if crop else image.resize(size, bilinear)
    return np.asarray(image).transpose(2, 0, 1)


def _turn_of(image: Any) -> str | None:
    """What makes it upright. Pillow's `exif_transpose` also rewrites the other tags, which may be damaged."""
    try:
        return _UPRIGHT.get(image.getexif().get(_ORIENTATION))
    except SyntaxError:  # the EXIF data is damaged, and the pixels are not
        return None


def _as_rgb(image: Any) -> Any:
    library = pillow()
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM")):
        deep = np.asarray(image).astype(np.uint32)  # Pillow's own conversion makes all from 255 up white
        grey = np.where(deep == image.info.get("transparency", -1), 255, (deep + 128) // 257)
        image = library.fromarray(grey.astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise ValueError("its pixels are signed, 32-bit or floats, which have no fixed range; save it in 8 or 16 bits")
    if image.has_transparency_data:  # the colours under transparent pixels are arbitrary
        image = library.alpha_composite(library.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
