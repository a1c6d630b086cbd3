"""Dask's `LocalCluster`, but patient with a nanny that is restarting its worker."""

import asyncio
from typing import Any

import dask.config
import distributed
from dask.utils import parse_timedelta
from distributed.core import Status
from distributed.deploy.cluster import Cluster


class LocalCluster(distributed.LocalCluster):
    """Dask's closes a nanny whose worker is absent 15 s after a death, as on a busy machine or after a second death."""

    def _update_worker_status(self, op: str, msg: Any) -> None:
        if op == "remove":
            delay = parse_timedelta(dask.config.get("distributed.deploy.lost-worker-timeout"))
            name = self.scheduler_info["workers"][msg]["name"]
            asyncio.get_running_loop().call_later(delay, self._forget_if_ended, name)
        Cluster._update_worker_status(self, op, msg)

    def _forget_if_ended(self, name: Any) -> None:
        """So that `scale` replaces a worker that has retired."""
        if name in self.workers and self.workers[name].status not in (Status.running, Status.starting, Status.init):
            self._futures.add(asyncio.ensure_future(self.workers.pop(name).close()))
