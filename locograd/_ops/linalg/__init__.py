"""Matrix products, dense and sparse, and factorisations. Start with `contract`."""
