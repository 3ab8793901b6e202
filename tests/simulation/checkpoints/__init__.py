"""The real checkpoint coordinator, local caches, slot rule and commit code, with a simulated network, store and clock.

cluster.py   time, the network, storage, and the promises that must hold. `Cluster` is the whole interface
node.py      one life of a node's agent: its coordinator and cache, and a model of its driver and workers
storage.py   a checkpoint folder in a dict
script.py    the commands of the text scenarios in scenarios/, and a stand-in for the rendezvous
schedules.py seeded scenarios: `python -m simulation.checkpoints.schedules SEED` in tests/ prints one
"""
