"""From a worker's state to a snapshot, and back."""
