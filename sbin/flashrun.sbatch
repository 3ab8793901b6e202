#!/bin/bash
# Usage: sbatch -N4 [sbatch options] flashrun.sbatch [KEY=VALUE ...] [-- SCRIPT [ARGS ...]]
#
# It uses the Python that a first argument --python=PATH or $SLURMFLASH_PYTHON names. Otherwise it takes the
# first that has slurmflash: of the active venv, of ./.venv, of `slurmflash` on PATH, of conda, or python3.
#
#SBATCH --job-name=slurmflash
#SBATCH --exclusive
#SBATCH --no-kill
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

if [[ ${1:-} == --python=* ]]; then
    SLURMFLASH_PYTHON=${1#*=}
    shift
fi
if [[ -z ${SLURM_JOB_ID:-} ]]; then
    echo "slurmflash: this is no Slurm job, so it runs on this machine. To queue it: sbatch -N4 $0 ..." >&2
fi
if [[ -n ${SLURMFLASH_PYTHON:-} ]]; then
    candidates=("$SLURMFLASH_PYTHON")
else
    installed=$(command -v slurmflash || true)
    candidates=("${VIRTUAL_ENV:+$VIRTUAL_ENV/bin/python}" "$PWD/.venv/bin/python"
        "${SLURM_SUBMIT_DIR:+$SLURM_SUBMIT_DIR/.venv/bin/python}" "${installed:+${installed%/*}/python}"
        "${CONDA_PREFIX:+$CONDA_PREFIX/bin/python}" python3)
fi
for python in "${candidates[@]}"; do
    if [[ -n $python ]] && "$python" -c 'import slurmflash, msgspec' 2>/dev/null; then
        exec "$python" -m slurmflash run --example "$@"
    fi
done
echo "slurmflash: error: no Python with slurmflash among: ${candidates[*]}." \
    "Activate its environment before sbatch, or set SLURMFLASH_PYTHON" >&2
exit 2
