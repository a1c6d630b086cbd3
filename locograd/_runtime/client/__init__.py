"""What runs in the user's process. Start at `session` for a cluster, and `distributed_array` for a value."""
