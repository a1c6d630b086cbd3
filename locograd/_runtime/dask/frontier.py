"""Runs on the scheduler: keeps the finished tasks of a computation that loses a worker, until its client goes on.

Like `scheduler_plugin`, this module is pickled by value, and must import nothing of locograd.
"""

from collections.abc import Collection
from typing import Any


class Frontiers:
    """Holds each running computation's *frontier*: its results that are in memory, or are being computed.

    Dask drops those as soon as what waits for them fails, as it does when scattered data dies with a worker. A
    computation is known by a token in all its keys, and its frontier is wanted by a pretended client of that name.
    """

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._clients: dict[str, str] = {}  # by token

    def guard(self, client: str, token: str, key: str) -> bool:
        """Once the graph with `key` is here to use the last frontier, lets that go, and looks out for the next."""
        if key not in self._scheduler.tasks or client not in self._scheduler.clients:
            return False
        self._clients[token] = client
        self._release(token)
        return True

    def before_removal(self) -> None:
        """Dask is removing a worker, and has yet to draw the consequences for the tasks."""
        for token in self._clients:
            self._hold(token, self._find(token, self._scheduler.workers))

    def after_removal(self, lost: Collection[Any]) -> None:
        """Cancels the rest of each graph with a `lost` key, which also wakes its client.

        Dask would compute those again, and for that everything before them, in the place of useful work.
        """
        for token, client in self._clients.items():
            if any(token in str(key) for key in lost):
                clients = self._scheduler.clients
                rest = clients[client].wants_what - clients[token].wants_what
                keys = [task.key for task in rest if token in str(task.key)]
                self._scheduler.client_releases_keys(keys=keys, client=client)
                self._scheduler.report({"op": "cancelled-keys", "keys": keys}, client=client)

    def take(self, client: str, token: str, live: list[str], running: bool) -> dict[str, str]:
        """Holds the frontier on the `live` workers, with or without `running` tasks. Returns a worker for each key."""
        if client not in self._scheduler.clients:
            return {}
        self._clients[token] = client
        found = self._find(token, set(live))
        found = {key: address for key, address in found.items() if running or self._scheduler.tasks[key].who_has}
        self._hold(token, found)
        self._release(token, but=found)
        return found

    def forget(self, token: str) -> None:
        self._clients.pop(token, None)
        if token in self._scheduler.clients:
            self._scheduler.remove_client(token)

    def forget_all_of(self, client: str) -> None:
        for token in [token for token, owner in self._clients.items() if owner == client]:
            self.forget(token)

    def _find(self, token: str, live: Collection[str]) -> dict[str, str]:
        def holder(task: Any) -> str | None:
            return next((worker.address for worker in task.who_has or () if worker.address in live), None)

        found = {}
        for key, task in self._scheduler.tasks.items():
            if isinstance(key, str) and token in key:
                if address := holder(task):
                    found[key] = address
                elif (worker := task.processing_on) and worker.address in live and all(map(holder, task.dependencies)):
                    found[key] = worker.address
        return found

    def _hold(self, token: str, keys: Collection[str]) -> None:
        self._scheduler.client_desires_keys(keys=list(keys), client=token)

    def _release(self, token: str, but: Collection[str] = ()) -> None:
        if holder := self._scheduler.clients.get(token):
            keys = [task.key for task in holder.wants_what if task.key not in but]
            self._scheduler.client_releases_keys(keys=keys, client=token)
