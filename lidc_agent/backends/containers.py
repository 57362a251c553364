"""The commands that put a program in bubblewrap or Apptainer, where it sees its own folders under /job."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from lidc_agent.apps.definition import App
from lidc_agent.apps.user_command import CONDA_PREFIX
from lidc_agent.backends.interface import Workspace
from lidc_agent.backends.isolation import PROC_AND_DEV, bubblewrap_words
from lidc_agent.backends.visibility import View, binds

# A workspace as a program sees it in a sandbox, a container or a pod.
INSIDE = Workspace(Path("/job"))


def own_folders(app: App, outside: Workspace) -> list[tuple[Path, Path, bool]]:
    """For each of the job's folders: its real path, where the program sees it, and whether it is writable."""
    # A mount at /tmp, or at the working folder, takes the place of ours.
    chosen = {Path("/tmp"): outside.tmp} | {
        Path(target): outside.root / source for source, target in app.mounts
    }
    work = chosen.pop(INSIDE.work, outside.work)
    return [
        *((source, target, True) for target, source in chosen.items()),
        (outside.tmp, INSIDE.tmp, True),
        (outside.inputs, INSIDE.inputs, False),
        (work, INSIDE.work, True),
        *([(app.conda_prefix.absolute(), Path(CONDA_PREFIX), False)] if app.conda_prefix else []),
    ]


def bubblewrap(app: App, outside: Workspace, progress: Path, devices: Sequence[str], view: View) -> list[str]:
    """The bwrap command. The job sees only its own folders, `view`, and what the `devices` options add."""
    argv = [*bubblewrap_words(app.network), *PROC_AND_DEV]
    argv += ["--bind", str(progress), str(INSIDE.root / progress.name)]
    for folder, inside, writable in own_folders(app, outside):
        argv += ["--bind" if writable else "--ro-bind", str(folder), str(inside)]
    argv += devices
    for mount in view.mounts:
        argv += ["--ro-bind" if mount.is_required else "--ro-bind-try", str(mount.source), str(mount.target)]
        for secret, place in mount.covers:
            if os.path.isdir(secret):
                argv += ["--tmpfs", place]
            elif os.path.exists(secret):
                argv += ["--ro-bind", "/dev/null", place]
    for link, target in view.links:
        argv += ["--symlink", target, str(link)]
    return [*argv, "--chdir", str(INSIDE.work), "--"]


def apptainer(app: App, image: str, outside: Workspace, gpus: int) -> list[str]:
    argv = ["apptainer", "--silent", "exec", "--containall", "--no-privs", "--no-eval"]
    argv += ["--pwd", str(INSIDE.work)]
    # Without this, the folders that a site binds for everyone would come along, and /home is often one.
    argv += ["--no-mount", "bind-paths,hostfs,home,cwd,tmp"]
    argv += [] if app.network else ["--net", "--network", "none"]
    argv += ["--nv"] if gpus else []
    for source, target, writable in (*own_folders(app, outside), *((*bind, False) for bind in binds(app))):
        fields = [f"src={source}", f"dst={target}"] + ([] if writable else ["ro"])
        argv += ["--mount", _mount(*fields)]
    is_source = app.image_param is None and (image.startswith("/") or "://" in image)
    return [*argv, image if is_source else f"docker://{image}"]


def apptainer_cover(empty_file: Path) -> str:
    """A mount that hides the file whose path is appended to it."""
    return _mount(f"src={empty_file}", "ro") + ",dst="


def _mount(*fields: str) -> str:
    return ",".join('"' + field.replace('"', '""') + '"' for field in ("type=bind", *fields))


def apptainer_scratch(outside: Workspace) -> dict[str, str]:
    """Apptainer builds a pulled image in TMPDIR, and puts that folder's real path between apostrophes in a script."""
    return {"APPTAINER_TMPDIR": "/tmp"} if "'" in os.path.realpath(outside.tmp) else {}


def apptainer_variables(inside: Mapping[str, str]) -> dict[str, str]:
    """Apptainer passes on only variables with this prefix, and HOME has an option of its own."""
    passed = {f"APPTAINERENV_{name}": value for name, value in inside.items() if name != "HOME"}
    return passed | {"APPTAINER_HOME": inside["HOME"]}
