"""What a notebook shows of tensors, locales and graphs. Nothing here computes, or waits for a worker."""
