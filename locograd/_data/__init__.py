"""`DataLoader`: batches of rows, which the workers read from storage themselves. Start at `loader`.

`order` says which rows make a batch, and `row_plan` records the inputs' expressions for those rows alone.
`assignment` says which locale reads what; there, `prefetch` caches it. `sources` defines the terms.
"""
