"""Whether an app's program can be found on this machine, as a job of it would look for it."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from lidc_agent.apps.command import program
from lidc_agent.apps.definition import App
from lidc_agent.backends.local import environment, reasons, records, tree
from lidc_agent.units import format_duration

SETUP_TIMEOUT_S = 30.0


def why_not(app: App) -> str | None:
    with tempfile.TemporaryDirectory(prefix="lidc-probe-", ignore_cleanup_errors=True) as folder:
        name, tmp = program(app), Path(folder)
        env = environment.variables(app.site, tmp, app.offer.resources.cpu)
        if app.site.setup:
            return _why_not_after_setup(name, app.site.setup, env, tmp)
    if os.sep in name and not os.path.isabs(name):
        return f"the program {name!r} is relative to the job's empty working folder; give its full path"
    if shutil.which(name, path=env["PATH"]):
        return None
    if os.path.isabs(name):
        return f"the program {name!r} {'is not executable' if os.path.exists(name) else 'was not found'}"
    return f"the program {name!r} was not found on PATH; install it, or add `setup` lines under [site]"


def _why_not_after_setup(name: str, setup: tuple[str, ...], env: dict[str, str], tmp: Path) -> str | None:
    progress, log = tmp / "progress", tmp / "log"
    progress.touch()
    argv = environment.after_setup([name], setup, env, work=tmp, progress=progress, dry_run=True)
    try:
        # A file and not a pipe, which anything left in the background would hold open.
        with log.open("wb") as out:
            shell = subprocess.Popen(
                argv,
                env=env,
                cwd=tmp,
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=out,
                start_new_session=True,
            )
    except OSError as error:
        return f"the shell for its setup lines could not be started: {error.strerror}"
    leader = tree.leader_of(shell.pid)
    try:
        status = shell.wait(SETUP_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        return f"its setup lines did not finish within {format_duration(SETUP_TIMEOUT_S)}"
    finally:
        tree.end(lambda: tree.marked(str(tmp), leader), grace_s=0)
        shell.wait()
    step = "".join(progress.read_text().split()[-1:])
    if step == records.SETUP_READY:
        return None
    cause = reasons.setup_failure(name, step, status)
    if step.isdigit():
        cause += f" ({setup[int(step) - 1]})"
    said = log.read_text(errors="replace").strip().splitlines()
    return f"{cause}: {said[-1][:200]}" if said and step != records.SETUP_NO_PROGRAM else cause
