"""Finds the images of each class, on the client and again on each locale, so that the list is never sent.

The classes are split into a bounded number of *parts*. A reader holds only a digest of each, and a locale lists a
part when it first needs one of its rows.
"""

import threading
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from locograd._backends.namespace import Array
from locograd._base.chunks import even_sizes
from locograd._base.errors import ArgumentError, MissingDataError
from locograd._io.common.folder import Folder
from locograd._io.common.stamps import digest
from locograd._io.images.decoding import SUFFIXES, UNREADABLE_SUFFIXES

_MOST_PARTS = 128
_LISTING = threading.Lock()  # or each reading thread would list the same part


class _Part(NamedTuple):
    names: list[str]
    versions: Array
    counts: list[int]  # of each class

    @property
    def digest(self) -> int:
        return digest("\0".join(self.names), self.versions.tobytes().hex())


@dataclass(frozen=True)
class Listing:
    """Gives the file of each row, as it was when the folder was opened."""

    folder: Folder
    pattern: str
    index: bytes = field(repr=False)  # uint64: each part's first class, first row and digest, and then the ends

    @staticmethod
    def of(folder: Folder, pattern: str) -> tuple["Listing", list[str], list[int]]:
        """With the names of the classes, and the number of images in each."""
        classes = _find_classes(folder, pattern)
        members, counts, index, rows = list(classes.values()), list[int](), [], 0
        for first, stop in pairwise(accumulate(even_sizes(len(classes), _MOST_PARTS), initial=0)):
            part = _list_part(folder, members[first:stop])
            index.append((first, rows, part.digest))
            counts, rows = counts + part.counts, rows + len(part.names)
        if not rows:
            raise MissingDataError(
                f"there are no images in class folders at {folder.show(pattern)}. "
                "It must hold a folder for each class, as in cat/1.jpg and dog/1.jpg"
            )
        packed = np.array([*index, (len(classes), rows, 0)], "<u8").tobytes()
        return Listing(folder, pattern, packed), list(classes), counts

    @property
    def table(self) -> Array:
        return np.frombuffer(self.index, "<u8").reshape(-1, 3)

    def file(self, row: int) -> tuple[str, int]:
        """Its name and version."""
        starts = self.table[:, 1]
        number = int(starts.searchsorted(np.uint64(row), "right")) - 1
        with _LISTING:
            members, parts = _listed_here(self)
            if number not in parts:
                (first, _, expected), stop = self.table[number].tolist(), int(self.table[number + 1, 0])
                if (part := _list_part(self.folder, members[first:stop])).digest != expected:
                    _listed_here.cache_clear()  # the change may be undone
                    raise self.folder.changed(self.pattern)
                parts[number] = part
        place = row - int(starts[number])
        return parts[number].names[place], int(parts[number].versions[place])


@lru_cache(maxsize=8)
def _listed_here(listing: Listing) -> tuple[list[dict[str, bool]], dict[int, _Part]]:
    """The members of each class, and the parts that this process has listed."""
    if listing.folder.kind("") is None:
        raise listing.folder.missing("")
    return list(_find_classes(listing.folder, listing.pattern).values()), {}


def _find_classes(folder: Folder, pattern: str) -> dict[str, dict[str, bool]]:
    """In sorted order, each with its members: folders, or else the files that the pattern fits."""
    matches, classes = folder.matches(pattern or "*", _is_hidden), defaultdict[str, dict[str, bool]](dict)
    folders = {name for name, is_folder in matches.items() if is_folder}
    if nested := sorted(name for name in folders if name.rpartition("/")[0] in folders):
        raise ArgumentError(f"{folder.show(pattern)} fits both {nested[0]} and the folder above it, as classes")
    for name in folders:
        classes[name.rpartition("/")[2]][name] = True
    for name in filter(_is_image, matches) if pattern and not folders else ():
        classes[folder.full(name).split("/")[-2]][name] = False
    return dict(sorted(classes.items()))


def _list_part(folder: Folder, classes: Sequence[dict[str, bool]]) -> _Part:
    names, versions, counts = [], [], []
    for members in classes:
        found: dict[str, int] = {}
        for name, is_folder in members.items():
            found |= folder.files(name, _is_hidden, _is_image) if is_folder else {name: folder.version(name)}
        for name in sorted(found, key=lambda name: name.rpartition("/")):  # as torchvision's `ImageFolder` does
            if name.lower().endswith(UNREADABLE_SUFFIXES):
                raise folder.fault(name, "Pillow does not decode this format; convert it to JPEG or PNG")
            names.append(name)
            versions.append(found[name])
        counts.append(len(found))
    return _Part(names, np.array(versions, "<u8"), counts)


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "__pycache__", "@eaDir")


def _is_image(name: str) -> bool:
    return name.lower().endswith(SUFFIXES + UNREADABLE_SUFFIXES)
