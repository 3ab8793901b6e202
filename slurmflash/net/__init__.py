"""Typed messages between the processes of one job, and the addresses they use."""
