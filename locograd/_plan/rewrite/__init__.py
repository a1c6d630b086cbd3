"""Pass 1, graph to graph: builds deferred gradients, removes repeated work, lowers ops. Start with `simplify`."""
