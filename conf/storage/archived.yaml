# Commits on scratch space, and every thousandth step also in a lasting place: storage=archived ckpt.archive=PLACE
ckpt.archive: ???
ckpt.archive_every: 1000
