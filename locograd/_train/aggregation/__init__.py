"""Combines the losses of several batches into the loss of one batch of all their rows. Start at `decompose`.

A mean of means is wrong when batches count unequally. So a recorded loss is split into *leaves*, such as its sums over
rows and their counts, and a `formula` of them. `totals` adds up the leaves over batches, and applies the formula once.
"""
