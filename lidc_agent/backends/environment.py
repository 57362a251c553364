"""Builds a job's environment: its variables, and the shell that runs the site's `setup` lines."""

import os
import secrets
import sys
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from shlex import quote

from lidc_agent.apps.definition import Site
from lidc_agent.backends.local.records import SETUP_NO_PROGRAM, SETUP_READY

# Left alone, these libraries start a thread for every CPU of the machine.
THREAD_COUNTS = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "JULIA_NUM_THREADS",
    "RAYON_NUM_THREADS",
    "GOMAXPROCS",
    "NUMBA_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "POLARS_MAX_THREADS",
    "TF_NUM_INTRAOP_THREADS",
    "TF_NUM_INTEROP_THREADS",
    "OPENCV_FOR_THREADS_NUM",
    "ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS",
    "RCPP_PARALLEL_NUM_THREADS",
    "R_DATATABLE_NUM_THREADS",
    # These start a process for every CPU: joblib, Python's own pools from 3.13 on, and BiocParallel.
    "LOKY_MAX_CPU_COUNT",
    "PYTHON_CPU_COUNT",
    "BIOCPARALLEL_WORKER_NUMBER",
)
_IS_FOUND = 'command -v -- "$1"'
# Under Landlock, a program can be found and yet be out of reach.
_CAN_BE_OPENED = f'found=$({_IS_FOUND}) && {{ [ ! -r "$found" ] || true <"$found"; }}'
HOST_SHELL = "/bin/bash" if os.path.exists("/bin/bash") else "/bin/sh"


def new_alias() -> Path | None:
    """A short path for a link to a workspace, or None if this machine has no place for one.

    Programs make Unix sockets under TMPDIR, and the path of a socket holds only about 100 bytes. A job
    without mounts of its own therefore reaches its temporary folder through this link. The files stay in the
    workspace. The name is random because other accounts can write to /tmp too.
    """
    return Path(f"/tmp/lidc-{secrets.token_hex(5)}") if os.access("/tmp", os.W_OK) else None


def agents_path() -> dict[str, str]:
    return {"PATH": _absolute(os.environ.get("PATH", os.defpath))}


@lru_cache(maxsize=1)
def _absolute(search_path: str) -> str:
    """A relative entry would otherwise mean the job's own folder."""
    entries = filter(None, search_path.split(os.pathsep))
    return os.pathsep.join(os.path.abspath(entry) for entry in entries)


def variables(site: Site, tmp: Path, cpus: int) -> dict[str, str]:
    """The job's variables except PATH, since an image has its own."""
    return {
        "HOME": str(tmp),
        "TMPDIR": str(tmp),
        "LANG": "en_US.UTF-8" if sys.platform == "darwin" else "C.UTF-8",
        # BLAST+ otherwise reports each run to NCBI. This is set for every app, since many of them call it.
        "BLAST_USAGE_REPORT": "false",
        **dict.fromkeys(THREAD_COUNTS, str(max(1, cpus))),
        **site.env,
    }


def after_setup(
    argv: Sequence[str],
    setup: Sequence[str],
    env: Mapping[str, str],
    *,
    work: Path,
    progress: Path,
    dry_run: bool = False,
    restore: str = "",
) -> list[str]:
    """Wrap a command in a shell that runs `setup` first, as a login shell, and writes each step to `progress`.

    The command stays in the shell's positional parameters, so it is never parsed. The lines run in a
    function, which hides those parameters from them and from any script that they source. `restore` runs before
    and after them, and sets what they may read but not change.
    """

    def tell(step: object) -> str:
        return f"echo {step} >>{quote(str(progress))}"

    script = [
        # The login profile may have replaced these. Keep what it added to PATH, behind ours.
        f'export PATH={quote(env["PATH"])}"${{PATH:+:$PATH}}"',
        *(f"export {name}={quote(value)}" for name, value in env.items() if name != "PATH"),
        f"cd {quote(str(work))} || exit",
        restore,
        "lidc_setup() {",
        *(f"{tell(number)}; eval {quote(line)} || exit" for number, line in enumerate(setup, 1)),
        # Shows that the last line was reached. An earlier one may `return`.
        "lidc_setup_done=1",
        "}",
        # A daemon that a line starts must not keep the program's standard output, or job.sh's report.
        "lidc_setup 7>&- 9>&-",
        '[ "${lidc_setup_done-}" ] || exit',
        restore,
        f"cd {quote(str(work))} || exit",
        # Ignore a shell function of that name, since `exec` could not run it.
        f'if (unset -f -- "$1" 2>/dev/null; {_CAN_BE_OPENED if dry_run else _IS_FOUND}) >/dev/null; then',
        tell(SETUP_READY),
        # So that bash goes on to report an `exec` that fails.
        "set +e; shopt -s execfail 2>/dev/null",
        "exit 0" if dry_run else 'exec "$@"' + (" >&9 9>&-" if setup else ""),
        "fi",
        tell(SETUP_NO_PROGRAM),
    ]
    run_script = ["-c", "\n".join(script), "lidc-setup", *argv]
    if not setup:
        return [HOST_SHELL, *run_script]
    # What the login profile and the lines print is no part of the result, so it goes to the log.
    return [HOST_SHELL, "-c", 'exec "$@" 9>&1 1>&2', "lidc-login", HOST_SHELL, "-l", *run_script]
