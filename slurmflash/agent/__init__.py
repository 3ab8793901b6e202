"""The loop that ties rendezvous, workers and checkpoints together on a node, and what starts it."""
