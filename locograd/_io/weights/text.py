"""The text and dates beside a file's tensors. They cannot be lazy, so there is a limit on their size."""

from dataclasses import dataclass

from locograd._io.common.source import SourceFile

_MOST_BYTES = 256 << 20


@dataclass
class TextAllowance:
    source: SourceFile
    taken: int = 0

    def take(self, name: str, size: int) -> None:
        self.taken += size
        if self.taken > _MOST_BYTES:
            raise self.source.fault(f"with {name!r}, its text is over the limit of {_MOST_BYTES >> 20} MiB")
