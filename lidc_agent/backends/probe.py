"""Checks whether an app can run on this machine, and what it would run. It looks for the program as a job would."""

import os
import shutil
import subprocess
import tempfile
from hashlib import sha256
from pathlib import Path

from lidc_agent.apps.command import image_of, is_pinned, program
from lidc_agent.apps.definition import App
from lidc_agent.backends import endings, environment
from lidc_agent.backends.interface import Task, Workspace
from lidc_agent.backends.local import records, tree
from lidc_agent.backends.software import Software
from lidc_agent.backends.visibility import binds
from lidc_agent.backends.wrapping import Wrapping
from lidc_agent.units import format_duration

SETUP_TIMEOUT_S = 30.0


def why_not(app: App, wrapping: Wrapping) -> str | None:
    if app.service:
        return "it names a Kubernetes Service, which takes the kubernetes backend"
    if app.image_param and not wrapping.uses_image(app):
        return "it runs the user's image, which takes Kubernetes, or Slurm with Apptainer"
    isolation = wrapping.isolation
    if app.offer.user_code and not wrapping.has_own_mounts(app):
        if isolation.setting == "none":
            return (
                "it runs the user's own code, which could read the agent's keys; "
                'set isolation = "auto" in lidc.toml'
            )
        return f"it runs the user's own code, which needs bubblewrap, and {isolation.obstacle}"
    name = "apptainer" if wrapping.uses_image(app) else program(app)
    path = (environment.agents_path() | dict(app.site.env))["PATH"]
    if wrapping.uses_sandbox(app):
        if isolation.mechanism == "bubblewrap" and isolation.obstacle:
            return f'{isolation.obstacle}; fix that and restart the agent, or set isolation = "auto" in lidc.toml'
        if isolation.mechanism == "landlock" and any(source != target for source, target in binds(app)):
            return f"only bubblewrap can show a folder of `binds` at another path, and {isolation.obstacle}"
        wrapping.view_of(app, refresh=True)
    # Without setup lines, a program that is not on the machine is not in the sandbox either.
    if wrapping.setup_of(app) or wrapping.uses_image(app) or (wrapping.uses_sandbox(app) and app.site.binds):
        return _try_in_scratch_folder(name, app, wrapping)
    if os.sep in name and not os.path.isabs(name):
        return f"the program {name!r} is relative to the job's empty working folder; give its full path"
    if shutil.which(name, path=path):
        return _try_in_scratch_folder(name, app, wrapping) if wrapping.uses_sandbox(app) else None
    if os.path.isabs(name):
        return f"the program {name!r} {'is not executable' if os.path.exists(name) else 'was not found'}"
    return f"the program {name!r} was not found on PATH; install it, or add `setup` lines under [site]"


def _try_in_scratch_folder(name: str, app: App, wrapping: Wrapping) -> str | None:
    try:
        with tempfile.TemporaryDirectory(prefix="lidc-probe-", ignore_cleanup_errors=True) as folder:
            return _try_wrapped(name, app, Workspace(Path(folder)), wrapping)
    except OSError:
        return None  # A full /tmp says nothing about the app, and jobs do not need it.


def identify(app: App, wrapping: Wrapping, software: Software) -> str | None:
    """A digest of the setup lines, what they set, and the files that a job would run. None if it cannot be known."""
    setup = wrapping.setup_of(app)
    variables = _after_setup(app, wrapping) if setup else environment.agents_path() | dict(app.site.env)
    if variables is None or "PATH" not in variables or (app.image_param and wrapping.uses_image(app)):
        return None
    words = [word for item in app.command for word in ((item,) if isinstance(item, str) else item)]
    # PATH itself is left out, since the programs that are found on it are in the digest.
    values = sorted((name, value) for name, value in variables.items() if name != "PATH")
    texts = [*words, *setup, *(value for _, value in values)]
    found: object
    if not wrapping.uses_image(app):
        bound = binds(app) if wrapping.uses_sandbox(app) else []
        found = software.digest(program(app), texts, variables, bound)
    elif (image := image_of(app, {}) or "").startswith("/"):
        found = software.digest(image, texts, variables, binds(app))
    else:
        # Apptainer asks the registry at each start what a tag stands for.
        found = is_pinned(image) and image
    return sha256(repr((setup, values, found)).encode()).hexdigest() if found else None


def _after_setup(app: App, wrapping: Wrapping) -> dict[str, str] | None:
    """The variables that a job of the app would start with, without those that differ for each job."""
    with tempfile.TemporaryDirectory(prefix="lidc-probe-", ignore_cleanup_errors=True) as folder:
        space = Workspace(Path(folder))
        if _try_wrapped("/bin/sh", app, space, wrapping, "-c", "/usr/bin/env -0 >variables"):
            return None
        listed = os.fsdecode((space.work / "variables").read_bytes()).replace(folder, "")
    pairs = (entry.partition("=") for entry in listed.split("\0") if entry)
    return {name: value for name, _, value in pairs if name not in ("_", "PWD", "OLDPWD", "HOME", "TMPDIR")}


def _try_wrapped(name: str, app: App, space: Workspace, wrapping: Wrapping, *arguments: str) -> str | None:
    """Why the program cannot be started after the setup lines. It is really run only if there are `arguments`."""
    task = Task(space, app, {}, app.offer.resources, None)
    progress = space.root / "progress"
    progress.touch()
    for folder in (space.inputs, space.work, space.tmp):
        folder.mkdir()
    command = wrapping.probe([name, *arguments], task, progress, dry_run=not arguments)
    try:
        # A file and not a pipe, which anything left in the background would hold open.
        with space.log.open("wb") as out:
            shell = subprocess.Popen(
                command,
                env=environment.agents_path() | environment.variables(app.site, space.tmp, 1),
                cwd=space.work,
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
        tree.end(lambda: tree.marked(str(space.tmp), leader), grace_s=0)
        shell.wait()
    step = "".join(progress.read_text().split()[-1:])
    if step == records.SETUP_READY:
        return None
    cause = endings.setup_failure(name, step, status)
    if step == records.SETUP_NO_PROGRAM:
        sandboxed = wrapping.uses_sandbox(app)
        return (
            f"{cause}, in the sandbox; if it is installed, add its folder to `binds` under [site]"
            if sandboxed
            else f"{cause}, after the setup lines"
        )
    if step.isdigit():
        cause += f" ({wrapping.setup_of(app)[int(step) - 1]})"
    said = space.log.read_text(errors="replace").strip().splitlines()
    cause = f"{cause}: {said[-1][:200]}" if said else cause
    if wrapping.uses_sandbox(app):
        cause += "; a folder is visible in the sandbox only if it is in `binds` under [site]"
    return cause
