"""Decides for all nodes which snapshots are held, mirrored, persisted and restored. Only `driver` does I/O."""
