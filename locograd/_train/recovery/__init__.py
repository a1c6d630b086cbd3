"""Takes a `Trainer` back to a replica or a checkpoint when a worker dies, and replays it. Start at `manager`."""
