"""Carries the caches of `torch.compile` to the node that takes a rank over, and to the next job."""

VARIABLE = "SLURMFLASH_COMPILE"  # a path, to which a worker and its agent add the endings below
FETCHING = ".fetching"  # the agent is looking for the bundle of this rank
FETCHED = ".fetched"  # that bundle, verified
MADE = ".made"  # a bundle that the worker has made. Its name comes before the ending
KEPT = ".kept"  # the keys of the artifacts in the last bundle that was loaded or made
FETCH_S = 120  # the longest that a compile waits for a bundle
