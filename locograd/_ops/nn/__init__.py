"""Convolution, pooling, attention and recurrent layers. Their `forward` is the fallback for a hand-written kernel."""
