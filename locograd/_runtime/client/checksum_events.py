"""Receives the checksums of a task graph's tasks, as Dask events.

A worker sends a task's event before it reports the task's end, so no result outlasts a worker without its checksums.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from distributed import Client

from locograd._runtime.common.messages import CHECKSUM_TOPIC


class ChecksumEvents:
    """One client's subscription. It lasts only while some graph runs, since Dask never drops a subscriber itself."""

    def __init__(self, client: Client) -> None:
        self._client, self._lock = client, threading.Lock()
        self._by_token: dict[str, bytearray] = {}

    @contextmanager
    def receiving(self, token: str, checksums: bytearray) -> Iterator[None]:
        try:
            with self._lock:
                if not self._by_token and self._is_running:
                    self._client.subscribe_topic(CHECKSUM_TOPIC, self._receive)
                self._by_token[token] = checksums
            yield
        finally:
            with self._lock:
                if self._by_token.pop(token, None) is not None and not self._by_token and self._is_running:
                    self._client.unsubscribe_topic(CHECKSUM_TOPIC)

    @property
    def _is_running(self) -> bool:
        return bool(self._client.status == "running")

    def _receive(self, event: Any) -> None:
        _, (token, checksums) = event
        self._by_token.get(token, bytearray()).extend(checksums)
