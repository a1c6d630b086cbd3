"""The fragments of shuffles, on any locale: `store` keeps them on disk, and `fetch` brings them from other workers."""
