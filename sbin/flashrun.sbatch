#!/bin/bash
# Usage: sbatch -N4 [sbatch options] flashrun.sbatch [KEY=VALUE ...] [-- SCRIPT [ARGS ...]]
#
# It uses $SLURMFLASH_PYTHON if that is set. Otherwise it takes the first Python that has slurmflash:
# that of the active environment, of ./.venv, of `slurmflash` on PATH, or python3.
#
#SBATCH --job-name=slurmflash
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --no-kill
#SBATCH --open-mode=append
set -euo pipefail

if [[ -n ${SLURMFLASH_PYTHON:-} ]]; then
    candidates=("$SLURMFLASH_PYTHON")
else
    installed=$(command -v slurmflash || true)
    candidates=("${VIRTUAL_ENV:+$VIRTUAL_ENV/bin/python}" "$PWD/.venv/bin/python"
        "${SLURM_SUBMIT_DIR:+$SLURM_SUBMIT_DIR/.venv/bin/python}" "${installed:+${installed%/*}/python}" python3)
fi
for python in "${candidates[@]}"; do
    if [[ -n $python ]] && "$python" -c 'import slurmflash, msgspec' 2>/dev/null; then
        exec "$python" -m slurmflash run --example "$@"
    fi
done
echo "slurmflash: error: no Python with slurmflash among: ${candidates[*]}." \
    "Activate its environment before sbatch, or set SLURMFLASH_PYTHON" >&2
exit 2
