"""How the client outlasts a dead worker. Start at `retry`, which plans again for the workers that remain."""
