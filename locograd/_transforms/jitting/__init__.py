"""`jit`. Start at `function.py`.

`closure` finds all that a call can see, which gives the cache's key. `tracing` runs the function once on tracers, and
makes a `Recording` of its ops and its side effects, which every call replays. An `observer` notes what else the
function depends on.
"""
