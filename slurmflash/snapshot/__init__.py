"""Checkpoints as bytes, without torch.

Each node has a checkpoint server, in its agent or in a saver process, with a local cache of slots for each
checkpoint folder. The first node's server also runs the coordinator, which learns which snapshots are whole and
tells every node what to hold, mirror, write and download.
"""
