"""Moves bytes between processes in a resident step. This is where a gradient crosses between workers.

There is no all-reduce call. The planner writes a reduce-scatter and an all-gather as transfers between pairs of
locales, and `StepExecutor._run` hands each to `Exchange.send` and `Exchange.receive`. Start there, in `exchange`.
"""
