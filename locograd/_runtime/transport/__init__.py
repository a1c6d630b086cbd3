"""Moves bytes between processes in a resident step. This is where a gradient crosses between workers.

`collectives` says which rounds of messages a task consists of, and the worker's `Dataflow` hands each round to
`Exchange.post` and `Exchange.collect`. Start there, in `exchange`. The collectives' algorithms are in `routing`.
"""
