"""One allocation: starting the agents, minding the time limit, and requeueing."""
