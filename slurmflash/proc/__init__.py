"""Starting, warming and ending workers, and carrying their output."""

LONGEST_MESSAGE = 1 << 20  # between the agent and the parent of its workers
