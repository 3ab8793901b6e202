"""Data order that survives a restart and a change of size."""
