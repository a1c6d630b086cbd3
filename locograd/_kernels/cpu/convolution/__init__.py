"""Convolution and its gradients: planned once for each shape, and then run by one native call."""
