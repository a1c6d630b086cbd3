"""Ops that hold a recorded function: calls, loops and maps over chunks."""
