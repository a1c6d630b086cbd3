"""How the client outlasts a dead worker: it logs each computation, replicates results now and then, and replays.

retry.py      plans a computation again for the workers that remain, and has its lost inputs replayed
replay.py     computes lost arrays again from the log
verify.py     refuses a replay that took other values from a store or a user's op
recorder.py   logs computations as they start, and replicates their results on a thread when that is due
replicas.py   chooses what to replicate, and on which workers
log.py        the log's entries, and how it is kept small
recipe.py     turns a logged structure and its arguments into a graph again
arguments.py  finds the readers among those arguments
"""
