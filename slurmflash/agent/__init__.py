"""One node's agent: a pure state machine, its driver, the worker group and plugins."""
