"""Opens zarr stores in zip files, and tells what state a `ZipStore` is in."""

import zipfile
from functools import lru_cache
from pathlib import Path

from zarr.core.sync import sync
from zarr.storage import ZipStore

from locograd._base.errors import FormatError, MissingDataError
from locograd._io.common.stamps import Stamp, file_stamp

_DOCUMENTS = {"zarr.json", ".zarray", ".zgroup"}


def is_being_written(store: ZipStore) -> bool:
    """zarr opens a closed or unpickled store again in its first mode, and mode "w" empties the file."""
    return store._is_open and not store.read_only


def was_closed(store: ZipStore) -> bool:
    return not store._is_open and hasattr(store, "_zf")


def zip_for_reading(path: Path) -> tuple[ZipStore, str]:
    """The file as it is now, and the folder in it that holds everything, if the store was zipped with its folder."""
    if (stamp := file_stamp(path)) is None:
        raise MissingDataError(f"there is no zarr store at {path}; on a cluster, every worker must see it too")
    return _open_zip(path, stamp)


@lru_cache(maxsize=8)
def _open_zip(path: Path, stamp: Stamp) -> tuple[ZipStore, str]:
    try:
        store = sync(ZipStore.open(path, mode="r"))
        with zipfile.ZipFile(path) as archive:
            names = [name.rpartition("/") for name in archive.namelist()]
    except zipfile.BadZipFile as error:
        raise FormatError(
            f"{path} is neither a folder nor a whole zip file ({error}). If a ZipStore is writing it, close that first"
        ) from None
    folders = {folder for folder, _, name in names if name in _DOCUMENTS}
    top = min(folders, key=len, default="")
    return store, top if all(f"{folder}/".startswith(f"{top}/") for folder in folders) else ""
