"""Starting, warming and ending workers, and carrying their output."""

LONGEST_MESSAGE = 1 << 20  # between the agent and the parent of its workers
ATTACH = "SLURMFLASH_ATTACH"  # names a module whose `attach()` a Python worker calls before the user's code
