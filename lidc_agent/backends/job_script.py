"""Puts job.sh where a job can read it, and builds the arguments that run a program under it.

Whoever starts job.sh opens descriptor 7 for its report, which `endings.exited` reads.
"""

import secrets
from pathlib import Path
from shlex import join

from lidc_agent.apps.definition import App
from lidc_agent.backends.containers import INSIDE
from lidc_agent.backends.environment import HOST_SHELL
from lidc_agent.backends.interface import Workspace
from lidc_agent.backends.local import leftovers

_SCRIPT = Path(__file__).with_name("job.sh").read_bytes()
# It goes among the inputs, which isolation always makes read-only. No parameter's name begins with a dot.
_NAME = ".job.sh"


def install(workspace: Workspace) -> None:
    (workspace.inputs / _NAME).write_bytes(_SCRIPT)


def isolated(app: App) -> list[str]:
    """A shell's arguments that run the program under job.sh in a sandbox, a container or a pod."""
    # Not every volume of a pod can hold a FIFO.
    return _arguments(app, INSIDE, mark="", fifo_folder=Path("/dev/shm"))


def on_host(app: App, workspace: Workspace) -> list[str]:
    """Like `isolated`, on a node where the job can see other people's processes."""
    return _arguments(app, workspace, mark=secrets.token_hex(8), fifo_folder=workspace.tmp)


def with_apptainer(app: App, workspace: Workspace, apptainer: list[str]) -> list[str]:
    """The prefix of the program's command. `apptainer` is the command that enters the image.

    Apptainer kills what is left when the program exits, so job.sh has to run inside. If the image has no
    shell, it runs outside, where it can still save the standard output. The first try says through a pipe
    that it has begun. A job cannot take that back, so it cannot have itself started a second time.

    Only three descriptors pass through Apptainer. That pipe takes the place of standard error, which keeps
    Apptainer's complaint about a missing shell out of the log. The real standard error goes in as standard input.
    """
    begin = 'exec 7>&2 2>&0 </dev/null; echo lidc-begun >&7; exec /bin/sh "$@"'
    inside = [*apptainer, "/bin/sh", "-c", begin, "lidc-job", *isolated(app)]
    outside = [HOST_SHELL, *on_host(app, workspace), *apptainer]
    script = f"""\
{{ report=$({join(inside)} "$@" 0>&2 2>&1 >&8 7>&- 8>&-); }} 8>&1
status=$?
case $report in *lidc-begun*) printf '%s\\n' "$report" >&7; exit $status ;; esac
exec {join(outside)} "$@"
"""
    return [HOST_SHELL, "-c", script, "lidc-apptainer"]


def _arguments(app: App, seen: Workspace, mark: str, fifo_folder: Path) -> list[str]:
    stdout = str(seen.work / app.stdout) if app.stdout else ""
    fifo = fifo_folder / f"lidc-{secrets.token_hex(8)}.fifo"
    return [str(seen.inputs / _NAME), mark, stdout, str(fifo), *map(str, leftovers.PATIENCE)]
