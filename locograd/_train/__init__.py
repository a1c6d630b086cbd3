"""`Trainer` and `TrainingLoop`. Start at `trainer`; what the two share is in `run`.

`step` records one optimizer step, and `pipeline` tracks it until it commits or rolls back. Beneath them, `state`
captures what users keep in attributes and `aggregation` combines batches' losses. Above, `checkpoint` saves and resumes
a run, and `recovery` goes back to a checkpoint when the runtime cannot replay.
`jitted` records a step once, and repeats it.
"""
