"""Encodes a checkpoint's JSON documents, and reads and writes the root one, which lists the generations."""

import json
import re
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from numcodecs import CRC32C

from locograd._base.errors import CheckpointError
from locograd._io.checkpoint.files import Files, check_size
from locograd._io.common.nesting import TOO_DEEP

VERSION = 1
DOCUMENT = "zarr.json"
GENERATION = re.compile(r"generation-([0-9]{6,18})-[0-9a-f]{16}")
_MARK = "locograd_checkpoint"


@dataclass(frozen=True)
class Generation:
    """One committed save, as the root document lists it."""

    name: str
    crc32c: int  # of its document, the manifest

    @property
    def number(self) -> int:
        return int(self.name.split("-")[1])


def checksum(content: Any) -> int:
    return int(CRC32C.checksum(np.frombuffer(content, np.uint8)))


def as_json(document: Any) -> bytes:
    content = json.dumps(document, allow_nan=False, separators=(",", ":")).encode()
    check_size(len(content), "the state, without its tensors and arrays,")
    return content


def group_document(attributes: dict[str, Any]) -> bytes:
    return as_json({"zarr_format": 3, "node_type": "group", "attributes": attributes})


def read_generations(files: Files) -> list[Generation] | None:
    """The committed generations, newest first; None if this is no checkpoint."""
    if (content := files.read(DOCUMENT)) is None:
        return None
    try:
        if (root := json.loads(content).get("attributes", {}).get(_MARK)) is None:
            return None
        if root["version"] > VERSION:
            raise CheckpointError(
                f"{files} has checkpoint format version {root['version']}, and this locograd knows only "
                f"version {VERSION}; install a newer locograd"
            )
        generations = [Generation(entry["name"], entry["crc32c"]) for entry in root["generations"]]
        if root["version"] != VERSION or not all(GENERATION.fullmatch(entry.name) for entry in generations):
            raise ValueError("it names an impossible version or generation")
    except RecursionError:
        raise CheckpointError(f"the {DOCUMENT} of {files} cannot be read: {TOO_DEEP}") from None
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise CheckpointError(f"{files} is damaged: its {DOCUMENT} cannot be read ({error!r})") from None
    return generations


def write_generations(files: Files, generations: list[Generation]) -> None:
    """Commits a save, by this one write of the root document. Attributes that others gave the group stay."""
    attributes = json.loads(files.read(DOCUMENT) or "{}").get("attributes", {})
    attributes[_MARK] = {"version": VERSION, "generations": list(map(asdict, generations))}
    files.write(DOCUMENT, group_document(attributes))
