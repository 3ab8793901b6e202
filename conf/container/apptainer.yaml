# Agents and workers run in the image that $IMAGE names. $APPTAINER_BIND adds folders, such as that of run.dir.
slurm.wrapper: [apptainer, exec, --nv, "${oc.env:IMAGE}"]
