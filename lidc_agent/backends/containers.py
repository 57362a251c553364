"""The commands that put a program in bubblewrap or Apptainer, where it sees its own folders under /job."""

import os
import stat
import sys
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path

from lidc_agent.apps.definition import App
from lidc_agent.backends.interface import Workspace

# A workspace as a program sees it in a sandbox, a container or a pod.
INSIDE = Workspace(Path("/job"))

_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/etc", "/opt", "/sys")
_GPU_DEVICES = (
    "kfd",
    "dri",
    "nvidiactl",
    "nvidia-uvm",
    "nvidia-uvm-tools",
    *(f"nvidia{n}" for n in range(16)),
)


def binds(app: App) -> list[tuple[str, str]]:
    """The site's read-only extras, as (source, where the program sees it)."""
    return [(bind.partition(":")[0], bind.rpartition(":")[2]) for bind in app.site.binds]


def own_folders(outside: Workspace) -> list[tuple[Path, Path, bool]]:
    """(source, where the program sees it, whether it may write there)"""
    return [
        (outside.tmp, Path("/tmp"), True),
        (outside.tmp, INSIDE.tmp, True),
        (outside.inputs, INSIDE.inputs, False),
        (outside.work, INSIDE.work, True),
    ]


def bubblewrap(app: App, outside: Workspace, progress: Path, gpus: int, hidden: Sequence[Path]) -> list[str]:
    """Only what is listed is there. A `hidden` folder that lies in something listed is covered over."""
    shown = [(path, path) for path in _SYSTEM]
    if app.command[0] == "{python}":
        shown += [(path, path) for path in sorted({sys.base_prefix, sys.prefix})]
    if app.network:
        shown.append((os.path.realpath("/etc/resolv.conf"),) * 2)
    argv = ["bwrap", "--unshare-all", *["--share-net"] * app.network, "--cap-drop", "ALL", "--new-session"]
    argv += ["--proc", "/proc", "--dev", "/dev", "--bind", str(progress), str(INSIDE.root / progress.name)]
    for folder, inside, writable in own_folders(outside):
        argv += ["--bind" if writable else "--ro-bind", str(folder), str(inside)]
    for device in _GPU_DEVICES if gpus else ():
        argv += ["--dev-bind-try", f"/dev/{device}", f"/dev/{device}"]
    for source, target in shown:
        argv += ["--ro-bind-try", source, target]
    for source, target in binds(app):
        argv += ["--ro-bind", source, target]
    secrets = [path.resolve() for path in hidden if path.exists()] + _private_settings()
    for source, target in (*shown, *binds(app)):
        real = Path(source).resolve()
        under = [path for path in secrets if path.is_relative_to(real)]
        for path in (path for path in under if not set(path.parents) & set(under)):
            covered = str(target / path.relative_to(real))
            argv += ["--tmpfs", covered] if path.is_dir() else ["--ro-bind", "/dev/null", covered]
    return [*argv, "--chdir", str(INSIDE.work), "--"]


@cache
def _private_settings() -> list[Path]:
    """What the agent's account can read in /etc, and others cannot."""

    def walk(folder: Path) -> Iterator[Path]:
        for path in folder.iterdir():
            mode = path.lstat().st_mode
            if stat.S_ISLNK(mode) or not os.access(path, os.R_OK):
                continue
            if not mode & stat.S_IROTH:
                yield path
            elif stat.S_ISDIR(mode) and os.access(path, os.X_OK):
                yield from walk(path)

    return list(walk(Path("/etc").resolve()))


def apptainer(app: App, image: str, outside: Workspace, gpus: int) -> list[str]:
    argv = ["apptainer", "--silent", "exec", "--containall", "--no-privs", "--no-eval"]
    argv += ["--pwd", str(INSIDE.work)]
    # Without this, the folders that a site binds for everyone would come along, and /home is often one.
    argv += ["--no-mount", "bind-paths,hostfs,home,cwd,tmp"]
    argv += [] if app.network else ["--net", "--network", "none"]
    argv += ["--nv"] * bool(gpus)
    for source, target, writable in (*own_folders(outside), *((*bind, False) for bind in binds(app))):
        fields = (f"src={source}", f"dst={target}", *["ro"] * (not writable))
        argv += [
            "--mount",
            ",".join(['"' + field.replace('"', '""') + '"' for field in ("type=bind", *fields)]),
        ]
    is_source = app.image_param is None and (image.startswith("/") or "://" in image)
    return [*argv, image if is_source else f"docker://{image}"]


def apptainer_variables(inside: Mapping[str, str]) -> dict[str, str]:
    """Apptainer passes on only variables with this prefix, and takes HOME by another way."""
    passed = {f"APPTAINERENV_{name}": value for name, value in inside.items() if name != "HOME"}
    return passed | {"APPTAINER_HOME": inside["HOME"]}
