"""Finds the local files that a computation reads or writes, and checks that the workers see them."""

import dataclasses
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from locograd._base.errors import MissingDataError
from locograd._runtime.client.session import Session


def local_paths(payload: Any) -> Iterator[Path]:
    """The files and folders that a reader or a writer names."""
    if isinstance(path := getattr(payload, "folder", payload), Path):
        yield path
    elif dataclasses.is_dataclass(payload):
        for field in dataclasses.fields(payload):
            yield from local_paths(getattr(payload, field.name))


def check_workers_see(payloads: Iterable[Any], session: Session) -> None:
    """After a failure to find a file: raise if the cause is that workers do not see what the client does."""
    paths = list({path for payload in payloads for path in local_paths(payload) if path.exists()})
    unseen: dict[str, list[Path]] = session.run([locale.address for locale in session.locales()], _absent, paths)
    if blind := sorted(address for address, missed in unseen.items() if missed):
        raise MissingDataError(
            f"{unseen[blind[0]][0]} exists on the client, but worker {', '.join(blind)} cannot see it. Workers "
            "open files themselves: use a path that is the same on every host, or a URL such as s3://..."
        ) from None


def _absent(paths: Iterable[Path]) -> list[Path]:
    return [path for path in paths if not os.path.exists(path)]
