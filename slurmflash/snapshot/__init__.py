"""Slots, mirroring, persisting, commits and retention: checkpoints as bytes, without torch.

A `Keeper` on each node, inside the agent or a saver process, has a `Shelf` of slots for each checkpoint
folder. For one session of the workers, the first node's keeper also runs a `Hub`, which learns which
snapshots are whole and tells every shelf what to hold. The hub has no state that outlives its workers.
"""
