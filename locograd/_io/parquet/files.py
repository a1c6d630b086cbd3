"""Finds the files of a Parquet dataset, and reads what their footers and paths say."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from decimal import Decimal
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

from locograd._base.errors import LocogradError, MissingDataError
from locograd._io.common.folder import Folder
from locograd._io.parquet.columns import arrow

_SUFFIXES = (".parquet", ".parq", ".pq")
_NULL_PARTITIONS = ("__HIVE_DEFAULT_PARTITION__", "NULL")  # the second is DuckDB's
_TABLE_LOGS = {"_delta_log": "Delta Lake", ".hoodie": "Hudi"}
_BUFFER_BYTES = 1 << 16  # for each column; without a buffer, pyarrow reads all of a row group's column at once
_REMOTE_BUFFER_BYTES = 1 << 20


@dataclass(frozen=True)
class File:
    """One version of one file."""

    folder: Folder
    name: str
    version: int

    @contextmanager
    def parsing(self) -> Iterator[None]:
        """Within it, pyarrow's errors name the file, and so does a change of the file."""
        with self.folder.unchanged(self.name, self.version):
            try:
                yield
            except (LocogradError, MemoryError):
                raise
            except (arrow().ArrowException, OSError, UnicodeError) as error:
                if getattr(error, "errno", None) or isinstance(error, PermissionError | TimeoutError | ConnectionError):
                    raise  # of the storage; pyarrow reports damage as a plain OSError
                raise self.folder.fault(self.name, f"it is cut short, damaged or no Parquet file ({error})") from None

    def open(self, footer: Any = None, *, pre_buffer: bool = False) -> Any:
        return arrow("pyarrow.parquet").ParquetFile(
            self.folder.seekable(self.name),
            metadata=footer,
            buffer_size=_REMOTE_BUFFER_BYTES if self.folder.remote else _BUFFER_BYTES,
            pre_buffer=pre_buffer,
            page_checksum_verification=True,
        )

    def partitions(self) -> dict[str, Any]:
        """The columns that its folders' names hold, as in ``year=2024``. A value that is no number stays text."""
        pairs = (part.split("=", 1) for part in self.name.split("/")[:-1] if "=" in part)
        return {unquote(key): _partition_value(unquote(text)) for key, text in pairs}


@lru_cache(maxsize=8)
def footer_of(file: File) -> tuple[Any, Any]:
    """The file's metadata and its Arrow schema."""
    with file.parsing():
        parquet = file.open()
        try:
            return parquet.metadata, parquet.schema_arrow
        finally:
            parquet.close(force=True)


def find_files(folder: Folder, rest: str) -> list[File]:
    """In the order of their names, with numbers in order of size, as Dask's ``part.2`` and ``part.10`` need."""
    if rest and folder.kind(rest) == "file":
        return [File(folder, rest, folder.version(rest))]
    versions: dict[str, int] = {}
    matches = folder.matches(rest, _is_hidden) if rest else {}
    for name in ("", *(name for name, is_folder in matches.items() if is_folder)):
        _refuse_table(folder, name)
    for name, is_folder in matches.items() if rest else [("", True)]:
        versions |= folder.files(name, _is_hidden, bool) if is_folder else {name: folder.version(name)}
    names = [name for name in versions if name.lower().endswith(_SUFFIXES) or folder.read(name, 4) == b"PAR1"]
    if not names:
        raise MissingDataError(f"there is no Parquet file at {folder.show(rest)}")
    return [File(folder, name, versions[name]) for name in sorted(names, key=_natural_order)]


def _refuse_table(folder: Folder, name: str) -> None:
    kinds = [kind for log, kind in _TABLE_LOGS.items() if folder.kind(f"{name}/{log}".lstrip("/"))]
    # Iceberg's files are in `data`, beside `metadata`.
    metadata = Folder(f"{folder.full(name).removesuffix('/data')}/metadata", folder.remote)
    if metadata.kind("") == "directory" and metadata.matches("*.metadata.json", _is_hidden):
        kinds.append("Iceberg")
    if kinds:
        raise folder.fault(name, f"it is a table of {kinds[0]}, whose files also hold deleted rows. Export it first")


def _is_hidden(name: str) -> bool:
    """As in Hadoop, whose ``_SUCCESS``, ``_temporary`` and ``.crc`` files lie among the data."""
    return name.startswith(".") or (name.startswith("_") and "=" not in name)


def _natural_order(name: str) -> tuple[list[Any], str]:
    parts = re.split(r"((?<==)-?\d+(?:\.\d+)?(?=/)|\d+)", name)  # a partition's key may have a sign and decimals
    return [Decimal(part) if i % 2 else part for i, part in enumerate(parts)], name


def _partition_value(text: str) -> Any:
    if text in _NULL_PARTITIONS:
        return None
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if re.fullmatch(r"-?\d{1,19}", text) and abs(int(text)) < 1 << 63:
        return int(text)
    with suppress(ValueError):
        return text if "_" in text else float(text)  # Python would read 2024_01 as a number
    return text
