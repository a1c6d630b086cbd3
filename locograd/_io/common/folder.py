"""Lists and opens the files below a local folder or a URL, for the readers of many files."""

import glob
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

from fsspec.core import url_to_fs  # type: ignore[import-untyped]

from locograd._base.errors import ArgumentError, FormatError, MissingDataError
from locograd._io.common.stamps import digest, object_stamp

NameTest: TypeAlias = Callable[[str], bool]


@dataclass(frozen=True)
class Folder:
    """A picklable handle on a folder. A *name* is a path below it, and a *version* differs after a file is written."""

    path: str
    # The fsspec file system of a URL. Its copies in different threads are unequal, and would each fill the caches.
    remote: Any = field(default=None, compare=False)

    @staticmethod
    def split(path: str | os.PathLike[str], storage_options: dict[str, Any] | None) -> tuple["Folder", str]:
        """The folder in which `path` starts, and the rest: nothing, a file's name or a glob."""
        given, remote = os.fspath(path).removeprefix("file://"), None
        if "://" in given:
            remote, given = url_to_fs(given, **(storage_options or {}))
        elif storage_options:
            raise ArgumentError(f"storage_options are for URLs, and {given} is a local path")
        else:
            given = Path(given).expanduser().absolute().as_posix()  # workers have other working directories
        parts = given.rstrip("/").split("/")
        # A name that exists is no pattern, even if it has brackets.
        for end in range(len(parts), 0, -1):
            start = "/".join(parts[:end])
            if (kind := Folder(start or "/", remote).kind("")) is not None:
                end -= kind == "file"
                return Folder("/".join(parts[:end]), remote), "/".join(parts[end:])
            if not glob.has_magic(start):
                break
        raise Folder(given, remote).missing("")

    def full(self, name: str) -> str:
        return f"{self.path}/{name}" if name else self.path

    def show(self, name: str) -> str:
        return str(self.remote.unstrip_protocol(self.full(name))) if self.remote else self.full(name)

    def fault(self, name: str, cause: str) -> FormatError:
        return FormatError(f"{self.show(name)} cannot be read: {cause}")

    def missing(self, name: str) -> MissingDataError:
        return MissingDataError(
            f"there is nothing at {self.show(name)}. Check the path; on a cluster, every worker must see it too"
        )

    def kind(self, name: str) -> str | None:
        """Either "file" or "directory", or None if there is neither."""
        if self.remote:
            return None if (details := self._details(name)) is None else str(details["type"])
        return "directory" if os.path.isdir(path := self.full(name)) else "file" if os.path.lexists(path) else None

    def version(self, name: str) -> int:
        if self.remote:
            if (details := self._details(name)) is None:
                raise self.missing(name)
            return _version_of(details)
        try:
            status = os.stat(self.full(name))
        except (FileNotFoundError, NotADirectoryError):
            raise self.missing(name) from None
        return digest(str(status.st_size), str(status.st_mtime_ns))

    def _details(self, name: str) -> Any:
        self.remote.invalidate_cache()
        try:
            return self.remote.info(self.full(name))
        except FileNotFoundError:
            return None

    def matches(self, pattern: str, is_hidden: NameTest) -> dict[str, bool]:
        """The names that fit a glob, and whether each is a folder."""
        if self.remote:
            self.remote.invalidate_cache()
            found = self._by_name(self.remote.glob(f"{glob.escape(self.path)}/{pattern}", detail=True))
            kinds = {name: details["type"] == "directory" for name, details in found.items()}
        else:
            names = glob.glob(pattern, root_dir=self.full("") or "/", recursive=True)
            kinds = {name.replace(os.sep, "/").rstrip("/"): os.path.isdir(self.full(name)) for name in names}
        spelled = set(pattern.split("/"))
        return {name: kinds[name] for name in kinds if not any(map(is_hidden, set(name.split("/")) - spelled))}

    def files(self, name: str, is_hidden: NameTest, is_wanted: NameTest) -> dict[str, int]:
        """The version of each wanted file in a folder, at any depth."""
        if not self.remote:
            return {each: self.version(each) for each in self._walk(name, is_hidden, ()) if is_wanted(each)}
        self.remote.invalidate_cache()
        return {
            each: _version_of(details)
            for each, details in self._by_name(self.remote.find(self.full(name), detail=True)).items()
            if is_wanted(each) and not any(map(is_hidden, each[len(name) :].split("/")))
        }

    def _by_name(self, found: dict[str, Any]) -> dict[str, Any]:
        """Without the empty objects by which some programs mark folders."""
        names = {path.removeprefix(self.path).lstrip("/"): details for path, details in found.items()}
        return {name: details for name, details in names.items() if name and not name.endswith("/")}

    def _walk(self, name: str, is_hidden: NameTest, above: tuple[str, ...]) -> Iterator[str]:
        """Follows links, but for one that leads back up."""
        if (real := os.path.realpath(self.full(name))) in above:
            return
        with os.scandir(real) as entries:
            children = [(entry.name, entry.is_dir()) for entry in entries if not is_hidden(entry.name)]
        for child, is_folder in children:
            below = f"{name}/{child}" if name else child
            yield from self._walk(below, is_hidden, (*above, real)) if is_folder else (below,)

    def read(self, name: str, length: int | None = None) -> bytes:
        """A file's content, or its start."""
        if self.remote:
            return bytes(self.remote.cat_file(self.full(name), end=length))
        with open(self.full(name), "rb") as file:
            return file.read(length)

    def seekable(self, name: str) -> str | BinaryIO:
        """A local path, or a file object that fetches only the ranges that are read."""
        return self.remote.open(self.full(name), cache_type="none") if self.remote else self.full(name)

    @contextmanager
    def unchanged(self, name: str, version: int) -> Iterator[None]:
        """Raises at the end of the block if the file has another version, which also explains any error within."""
        try:
            yield
        except Exception:
            self._check(name, version)
            raise
        self._check(name, version)

    def _check(self, name: str, version: int) -> None:
        if self.version(name) != version:
            raise self.changed(name) from None

    def changed(self, name: str) -> FormatError:
        return self.fault(name, "it has changed since it was opened. Open it again, or persist() what you read")


def _version_of(details: dict[str, Any]) -> int:
    stamp = object_stamp(details)
    return digest(str(details.get("size")), stamp.mark if stamp else str(details.get("Last-Modified")))
