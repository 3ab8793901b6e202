"""The real decision code of slurmflash.rendezvous, run against a simulated store, network and clock.

store.py      the store, with its stale reads and a count of requests
agent.py      a model of the agent's loop, its driver and its workers
world.py      time, faults, and the rules that must hold at every moment
schedules.py  seeded schedules of faults: `python -m simulation.schedules SEED` in tests/ tells one's story
script.py     the commands of the text scenarios in scenarios/
"""
