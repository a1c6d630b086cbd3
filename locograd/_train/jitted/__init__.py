"""`Trainer(jit=True)`. Start at `steps.py`.

An ordinary step replays a recording of the model and the loss. If it would take its own results as they are, it becomes
a `template`, and a `repeater` has the workers repeat it. `traps` give the tensors their values when somebody looks.
"""
