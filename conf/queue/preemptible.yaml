# A queue whose jobs may end at any moment, with too little notice for a last commit.
ckpt.persist_every: 5m
slurm.max_requeues: 500
slurm.max_idle: 10
