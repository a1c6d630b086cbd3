"""What a fused kernel computes, as plain data that the CPU and CUDA back ends both compile. Start at `fused_op`."""
