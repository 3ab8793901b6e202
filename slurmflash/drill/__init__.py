"""`slurmflash drill`: puts a script through faults, and compares what it saves with an undisturbed run."""
