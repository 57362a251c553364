"""The app `command`, whose jobs bring their own program, files and outputs. Its parameters are fixed here.

The job gets a copy of each input at the path that the user typed, so that it can change it and write beside it. A
relative path is in the working folder. For an absolute one, a folder of the job's own is mounted in place of the
input's parent. The working folder is then also mounted at `workdir`, the user's own, so that `../` leads there too.
"""

import re
from collections.abc import Iterable, Mapping
from pathlib import PurePosixPath

from lidc_agent.apps import steps
from lidc_agent.apps.values import quote
from lidc_agent.errors import UsageError
from lidc_agent.protocol.data import path_problem
from lidc_agent.protocol.offer import Param

Values = Mapping[str, tuple[str, ...]]

PARAMS = {
    "arg": Param("strings", optional=True, help="The program and its arguments"),
    "input": Param("paths", optional=True, help="Files and folders"),
    "at": Param("strings", optional=True, help="The path of each input; by default its base name"),
    "output": Param(
        "strings", optional=True, help="Paths or patterns; by default all that is new or changed"
    ),
    "folder": Param("strings", optional=True, help="An empty folder that the command finds in its own"),
    "env": Param("strings", optional=True, help="NAME=VALUE"),
    "workdir": Param("string", optional=True, help="Another path at which the job sees its working folder"),
    "image": Param(
        "strings", optional=True, help="A container image, which must have /bin/sh; one for each step"
    ),
    "steps": Param("strings", optional=True, help="In place of `arg`: a JSON list of commands, in pieces"),
    "volume": Param("strings", optional=True, help="With `steps`: an absolute path that they share"),
    "conda": Param("dir", optional=True, help="A locked conda environment"),
}
# The user's variables are set here, inside the sandbox. Outside it, one such as LD_PRELOAD would run her code.
_LAUNCHER = """\
while [ "$1" != -- ]; do export "$1"; shift; done
shift
[ -z "$LIDC_WORKDIR" ] || cd "$LIDC_WORKDIR" || exit
exec "$@"
"""
COMMAND = ("/bin/sh", "-c", _LAUNCHER, "lidc", ("LIDC_WORKDIR={workdir}",), ("{env}",), "--", "{arg}")
EVERYTHING = ("*", ".*")
# In an attempt's folder.
WORK, MOUNTS = PurePosixPath("work"), PurePosixPath("mounts")
# Where a job sees its conda environment. Packages have this path written into them.
CONDA_PREFIX = PurePosixPath("/job/conda")
MAX_MOUNTS, MAX_OUTPUTS, MAX_ARGUMENT_BYTES = 64, 1000, 100_000
_STEPS_FOLDER = PurePosixPath("/job/work")


def check(values: Values) -> None:
    """Check what no single value shows."""
    if "steps" in values:
        steps.check(values)
    else:
        _check_one_command(values)
    if len(values.get("output", ())) > MAX_OUTPUTS:
        raise UsageError(f"a command may name {MAX_OUTPUTS:,} outputs; name their folder")
    _check_inputs(values)


def _check_one_command(values: Values) -> None:
    if "arg" not in values:
        raise UsageError("command needs the parameter 'arg'; add arg=VALUE")
    if "volume" in values or len(values.get("image", ())) > 1:
        raise UsageError("`volume`, and more than one `image`, go only with `steps`")
    if not values["arg"][0]:
        raise UsageError("the command's program is empty")
    if sum(len(word.encode()) for word in (*values["arg"], *values.get("env", ()))) > MAX_ARGUMENT_BYTES:
        raise UsageError(f"the command has over {MAX_ARGUMENT_BYTES:,} bytes; put it in a script")
    for setting in values.get("env", ()):
        if not re.match(r"[A-Za-z_][A-Za-z0-9_]*=", setting):
            raise UsageError(f"the variable {quote(setting)} is not NAME=VALUE")
    for output in values.get("output", ()):
        if output.startswith("/") or ".." in output.split("/") or not output:
            raise UsageError(f"the output {quote(output)} is not inside the command's folder")


def _check_inputs(values: Values) -> None:
    if len(values.get("at", ())) not in (0, len(values.get("input", ()))):
        raise UsageError("`at` must give a path for each input")
    if len(mounts(values)) > MAX_MOUNTS:
        raise UsageError(f"the inputs are in over {MAX_MOUNTS} folders outside the command's own")
    folders(values)
    taken = set()
    for typed, place in zip(_paths(values), places(values), strict=True):
        if place in taken:
            raise UsageError(
                f"two inputs would be at {quote(typed)}; give one another path, as in NAME=SOURCE"
            )
        taken.add(place)


def outputs_of(values: Values) -> tuple[str, ...]:
    if "steps" in values:
        return tuple(output.lstrip("/") for output in values.get("output", ()))
    named = [str(PurePosixPath(output)) for output in values.get("output", ())]
    return (*(one for one in named if one != "."), *(EVERYTHING if "." in named or not named else ()))


def folders(values: Values) -> list[PurePosixPath]:
    """The folders to make in the attempt's folder, besides those of the inputs."""
    if len(given := values.get("folder", ())) > MAX_OUTPUTS:
        raise UsageError(f"a command may name {MAX_OUTPUTS:,} folders")
    for text in given:
        if problem := path_problem(text):
            raise UsageError(f"the folder {quote(text)} cannot be made: {problem}")
    return [WORK / text for text in given]


def places(values: Values) -> list[PurePosixPath]:
    """Where each input goes in the attempt's folder."""
    if "steps" in values:
        return [WORK / steps.absolute(path).relative_to("/") for path in _paths(values)]
    workdir, found = _workdir(values), []
    for path in map(_checked, _paths(values)):
        if not path.is_absolute():
            found.append(WORK / path)
        elif workdir and path.is_relative_to(workdir):
            found.append(WORK / path.relative_to(workdir))
        elif workdir and workdir.is_relative_to(path):
            raise UsageError(
                f"the input {quote(str(path))} holds the command's own folder; run the command there"
            )
        else:
            found.append(MOUNTS / path.relative_to("/"))
    return found


def mounts(values: Values) -> tuple[tuple[PurePosixPath, PurePosixPath], ...]:
    """Each path in the attempt's folder that the job sees elsewhere too, with that place. Parents come first."""
    if "steps" in values:
        volumes = _outermost(steps.volumes_of(values))
        return (MOUNTS, _STEPS_FOLDER), *((WORK / volume.relative_to("/"), volume) for volume in volumes)
    outside = ("/" / place.relative_to(MOUNTS) for place in places(values) if place.is_relative_to(MOUNTS))
    targets = _outermost(path if len(path.parts) == 2 else path.parent for path in outside)
    found = [(MOUNTS / target.relative_to("/"), target) for target in targets]
    workdir = _workdir(values)
    return (*found, (WORK, workdir)) if workdir else tuple(found)


def _outermost(paths: Iterable[PurePosixPath]) -> list[PurePosixPath]:
    distinct = set(paths)
    return sorted(path for path in distinct if distinct.isdisjoint(path.parents))


def _paths(values: Values) -> tuple[str, ...]:
    return values.get("at") or values.get("input", ())


def _workdir(values: Values) -> PurePosixPath | None:
    [text] = values.get("workdir", ("",))
    if text and not text.startswith("/"):
        raise UsageError(f"`workdir` is {quote(text)}, and must be an absolute path")
    return _checked(text) if text else None


def _checked(text: str) -> PurePosixPath:
    path = PurePosixPath(text)
    inner = str(path).removeprefix("/")
    if not text or (inner != "." and (problem := path_problem(inner))):
        raise UsageError(f"an input cannot be at {quote(text)}: {problem if text else 'it is empty'}")
    if path.is_absolute() and path.parts[1] in steps.RESERVED:
        raise UsageError(
            f"an input cannot be under /{path.parts[1]}; give it another path, as in NAME=SOURCE"
        )
    return path


def how_to_offer_commands(org: str) -> list[str]:
    return [
        "to let you run your own commands, an admin runs these two lines:",
        "    lidc apps add command",
        f"    lidc allow {org} --add-app command",
    ]
