"""What runs in any process, client or worker. Start at `execute.run_task`, which all three runners call."""
