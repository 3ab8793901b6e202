# Where checkpoints go by default, for each value of ckpt.storage.
backends:
  fs: ${run.dir}/checkpoints
  nfs: ${backends.fs}
  s3: s3://${ckpt.s3.bucket}/${ckpt.s3.prefix}
