"""Runs plans: in this process, as a Dask task graph, or resident on the workers. Start at `dispatch.start`.

    dask_arrays/  to and from `dask.array`
    repeat.py     on the client: repeats a step on its own results, several times to a message
    dispatch.py   on the client: plans a graph, and picks one of `client/runners/`
    recovery/     on the client: retries, the log and replicas, for when a worker dies
    client/       on the client: its session with a cluster, distributed arrays, the runners
    worker/       on each worker: the service that holds resident arrays, and the step executor
    shuffle/      on any locale: the fragments of shuffles, on disk
    transport/    between processes: shared memory, the wire, NCCL and control connections
    common/       in any process: executing one task of a plan, locales, messages
    dask/         all use of Dask's private API, and the scheduler plugin

Each imports only from those below it. In a training step, a gradient crosses between workers in `Exchange.post` and
`Exchange.collect` (`transport/exchange.py`). In a task graph, Dask moves it, as it does the result of any task.
"""

from locograd._runtime.dask.private_api import check_modules

check_modules()
