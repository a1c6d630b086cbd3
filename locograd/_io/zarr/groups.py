"""Creates the groups that enclose an array being written, and keeps their consolidated metadata current."""

import warnings
from dataclasses import dataclass
from typing import Literal

import zarr
from zarr.storage import FsspecStore, LocalStore

from locograd._base.errors import DataExistsError, FormatError
from locograd._base.modes import ModeScope
from locograd._io.zarr.location import Location
from locograd._io.zarr.metadata import ArrayDocuments, GroupInfo, group_at


@dataclass(frozen=True)
class ParentGroups:
    """The groups around an array, innermost first. A level without a `GroupInfo` has yet to be created."""

    levels: tuple[tuple[Location, GroupInfo | None], ...]

    @staticmethod
    def around(target: Location) -> "ParentGroups":
        """Finds the groups above `target` in its store, and those that the store's own folder or URL lies in."""
        levels: list[tuple[Location, GroupInfo | None]] = []
        within = len(target.path.split("/")) if target.path else 0
        gaps: list[Location] = []  # outside the store: they join a group further out only if they hold nothing
        location = _parent_of(target)
        while location is not None:
            try:
                group = group_at(location)
                is_array = group is None and ArrayDocuments.at(location) is not None
                if (group or is_array) and not all(gap.is_vacant() for gap in gaps):
                    break
            except (PermissionError, FormatError):
                if len(levels) < within:
                    raise
                break
            if is_array:
                raise DataExistsError(f"{location} is an array, so it cannot hold {target}")
            if group or len(levels) < within:
                levels, gaps = [*levels, *((gap, None) for gap in gaps), (location, group)], []
            else:
                gaps.append(location)
            location = _parent_of(location)
        return ParentGroups(tuple(levels))

    @property
    def zarr_format(self) -> Literal[2, 3]:
        return next((group.zarr_format for _, group in self.levels if group), 3)

    @property
    def consolidated(self) -> list[Location]:
        return [location for location, group in self.levels if group and group.is_consolidated]

    def make(self) -> None:
        name, content = (
            ("zarr.json", b'{"zarr_format": 3, "node_type": "group", "attributes": {}}')
            if self.zarr_format == 3
            else (".zgroup", b'{"zarr_format": 2}')
        )
        for location, group in reversed(self.levels):
            if group is None and group_at(location) is None:
                location.write(name, content)

    def refresh(self) -> None:
        """Consolidates their metadata again, since xarray trusts it and would not see what has changed."""
        for location in self.consolidated:
            location.forget_listings()
            with ModeScope((warnings, "filters", [("ignore", None, Warning, None, 0)])):  # zarr warns in format 3
                zarr.consolidate_metadata(location.store, location.path)


def name_of(location: Location) -> str:
    return str(location.folder.name if location.folder else str(location).rpartition("/")[2])


def _parent_of(location: Location) -> Location | None:
    store = location.store
    if location.path:
        return Location(store, location.path.rpartition("/")[0])
    if isinstance(store, LocalStore) and store.root.parent != store.root:
        return Location(LocalStore(store.root.parent), "")
    if isinstance(store, FsspecStore) and (above := store.path.rstrip("/").rpartition("/")[0]).strip("/"):
        return Location(FsspecStore(store.fs, path=above, allowed_exceptions=store.allowed_exceptions), "")
    return None
