"""A node's slots in shared memory, and the rule for which of them may be written over."""
