"""The real decision code of the rendezvous and the agent, run against a simulated store, network and clock.

store.py      the store, with its stale reads and a count of requests
agent.py      drivers for an agent's two state machines, and its workers
saves.py      a quick model of the checkpoint side
whole_job.py  the real checkpoint coordinator of checkpoints/ in its place, and schedules over all three
world.py      time, faults, and the rules that must hold at every moment
schedules.py  seeded schedules of faults: `python -m simulation.schedules SEED` in tests/ tells one's story
seeds.py      runs many schedules on all cores
script.py     the commands of the text scenarios in scenarios/
"""
