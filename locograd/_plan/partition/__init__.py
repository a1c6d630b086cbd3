"""Pass 2: splits the graph into stages, within which chunks need no communication. Start with `stage`."""
