"""The loss of several batches as one: their sums and counts add up, and the rest of the loss is worked out after."""
