# Agents and workers run in the image that $IMAGE names, and see the folders that $MOUNTS names, as in /a:/a,/b:/b.
slurm.srun_args: ["--container-image=${oc.env:IMAGE}", "--container-mounts=${oc.env:MOUNTS}"]
