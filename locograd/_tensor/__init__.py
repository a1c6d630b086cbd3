"""`Tensor`, the user's handle on a graph node, and the rules for when and where its value is computed.

Start at `tensor.py`; `evaluation.py` is the way from there into the runtime.
"""
