"""Containers for the agents of a job on the test cluster: apptainer, and a stand-in for pyxis."""

import shlex
import sys

from harness import ROOT, unavailable

APPTAINER = ROOT / ".tools/apptainer/bin/apptainer"
_PYTHON = sorted({sys.prefix, sys.base_prefix, str(ROOT), *(p for p in sys.path if p.endswith("site-packages"))})


def image(folder):
    """A root file system that is empty, but for the links into a /usr that will be mounted."""
    for name in ("usr", "etc", "dev", "proc", "sys", "tmp", "var/tmp", "workspace"):
        (folder / "image" / name).mkdir(parents=True, exist_ok=True)
    for name in ("bin", "sbin", "lib", "lib64"):
        if not (folder / "image" / name).is_symlink():
            (folder / "image" / name).symlink_to(f"usr/{name}")
    return folder / "image"


def apptainer(cluster, folder, mounts, *options):
    """The setting, and the variables for sbatch. Nothing is mounted but Python and `mounts`."""
    if not APPTAINER.exists():
        unavailable("apptainer is not installed; run tests/testbed/setup")
    root = image(folder)
    for path in (*_PYTHON, *mounts):
        (root / str(path).lstrip("/")).mkdir(parents=True, exist_ok=True)
    binds = ",".join(map(str, ["/usr:/usr:ro", *_PYTHON, *mounts]))
    words = [APPTAINER, "--quiet", "exec", "--userns", "--no-mount=cwd,home,tmp", f"--bind={binds}", *options, root]
    return f"slurm.wrapper={shlex.join(map(str, words))}", {}


def pyxis(cluster, folder, mounts, *options):
    (folder / "bin").mkdir(parents=True, exist_ok=True)
    if not (folder / "bin/srun").exists():
        (folder / "bin/srun").symlink_to(ROOT / "tests/testbed/pyxis")
    pairs = ",".join(mount if ":" in mount else f"{mount}:{mount}" for mount in map(str, [*_PYTHON, *mounts]))
    words = [f"--container-image={image(folder)}", f"--container-mounts={pairs}", *options]
    return f"slurm.srun_args={shlex.join(words)}", {"PATH": f"{folder / 'bin'}:{cluster.env['PATH']}"}
