"""`from_images`: a lazy tensor of the images in a folder for each class, which the locales decode."""

import os
from dataclasses import dataclass
from typing import Any

import numpy as np

from locograd._backends.namespace import Array
from locograd._base.chunks import Region, Shape, as_chunks, region_shape, region_slices
from locograd._base.dtypes import INT64
from locograd._base.errors import ArgumentError
from locograd._functions.creation import tensor
from locograd._io.common.folder import Folder
from locograd._io.common.source import slab_shape
from locograd._io.common.tensors import stored_tensor
from locograd._io.images.decoding import decode, pillow
from locograd._io.images.listing import Listing
from locograd._tensor.tensor import Tensor

_MOST_IN_CHUNK = 256  # decoding takes long even for a small size, so it is worth spreading


@dataclass(frozen=True, eq=False)
class ImageReader:
    """Reads regions of the images, by decoding each row's file."""

    listing: Listing
    shape: Shape
    crop: bool
    dtype = np.dtype(np.uint8)

    @property
    def stored_chunks(self) -> Shape:
        """One image, so that a loader decodes only those of its batches."""
        return 1, *self.shape[1:]

    def read(self, region: Region) -> Array:
        result = np.empty(region_shape(region), self.dtype)
        for i, row in enumerate(range(*region[0]) if result.size else ()):
            result[i] = self._image(row)[region_slices(region[1:])]
        return result

    def _image(self, row: int) -> Array:
        folder, (name, version) = self.listing.folder, self.listing.file(row)
        try:
            with folder.unchanged(name, version):
                content = folder.read(name)
        except PermissionError as error:
            raise folder.fault(name, f"{error}. It is row {row} of the images") from None
        try:
            return decode(content, *self.shape[2:], crop=self.crop)
        except (ImportError, MemoryError):
            raise
        except Exception as error:  # Pillow's decoders raise errors of many kinds
            raise folder.fault(name, f"{error}. It is row {row} of the images; mend or remove it") from None


def from_images(
    folder: str | os.PathLike[str],
    size: int | tuple[int, int],
    *,
    crop: bool = False,
    storage_options: dict[str, Any] | None = None,
) -> tuple[Tensor, Tensor, list[str]]:
    """Open the images in a folder for each class, such as ``cat/1.jpg`` and ``dog/1.jpg``, as a lazy tensor.

    The files are listed now. The locales decode an image whenever it is needed.

    Parameters
    ----------
    folder : str or path
        Local or at a URL, and every worker must be able to open it. A glob chooses class folders, or files.
    size : int or (int, int)
        The height and width to which each image is resized.
    crop : bool, default False
        Keep each image's proportions and cut off its sides, rather than stretch it.
    storage_options : dict, optional
        For fsspec, with a URL.

    Returns
    -------
    images : Tensor
        RGB values in uint8, of shape (N, 3, height, width), sorted by class and then by name.
    labels : Tensor
        In int64, each image's position in `class_names`.
    class_names : list of str
        The folders' names, sorted.
    """
    pillow()
    sides = tuple(size) if isinstance(size, tuple | list) else (size, size)
    if len(sides) != 2 or not all(isinstance(side, int | np.integer) and side > 0 for side in sides):
        raise ArgumentError(f"size must be a positive integer or (height, width), not {size!r}")
    root, pattern = Folder.split(folder, storage_options)
    if pattern and root.kind(pattern) == "file":
        raise ArgumentError(f"{root.show(pattern)} is a file, and from_images needs a folder with one for each class")
    listing, class_names, counts = Listing.of(root, pattern)
    reader = ImageReader(listing, (sum(counts), 3, *map(int, sides)), bool(crop))
    rows = min(slab_shape(reader.shape, reader.dtype)[0], _MOST_IN_CHUNK)
    images = stored_tensor(reader, as_chunks({0: rows}, reader.shape, reader.dtype))
    return images, tensor(np.repeat(np.arange(len(counts), dtype=INT64), counts)), class_names
