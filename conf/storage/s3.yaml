# Checkpoints in a bucket: storage=s3 ckpt.s3.bucket=NAME
ckpt.storage: s3
ckpt.s3.bucket: ???
