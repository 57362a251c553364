"""A job of `command` that runs several programs in order, each in its own image, on shared volumes.

Such a job has no working folder of its own. Its inputs and outputs have absolute paths, and the attempt's `work` folder
mirrors them: /data/a is work/data/a, and comes home as data/a.

Only the volumes are mounted, and never `work` itself. A step that could reach a volume's parent could put a link in the
volume's place, and the next step would then have the link's target mounted.
"""

import re
from collections.abc import Iterable, Mapping
from pathlib import PurePosixPath
from shlex import join, quote
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from lidc_agent.apps import values as one_value
from lidc_agent.errors import UsageError
from lidc_agent.protocol.data import path_problem

Values = Mapping[str, tuple[str, ...]]

MAX_STEPS, MAX_PLAN_BYTES = 32, 256 * 2**10
# Linux takes no longer argument.
MAX_ARGUMENT_BYTES = 2**17 - 1
# How much of a stream that goes to a file is repeated in the job's log.
TAIL_BYTES = 8192
# The job's own folders and the kernel's.
RESERVED = ("job", "lidc", "lidc-streams", "proc", "sys", "dev")
# A backend that knows the image's own working folder puts it in this variable.
IMAGE_FOLDER = "LIDC_IMAGE_FOLDER"
# These lines part the steps in the job's stdout and stderr. A time is in Unix seconds, or missing with `date`.
BEGINS = re.compile(rb"\[lidc: step (\d+) begins at (\d{0,11})\]\n")
EXITED = re.compile(rb"\n\[lidc: step (\d+) exited with status (\d{1,3}) at (\d{0,11})\]\n")
END_OF_STDOUT = re.compile(rb"\n\[lidc: end of step (\d+)'s output\]\n")


class Step(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    command: Annotated[tuple[str, ...], Meta(min_length=1)]
    env: dict[str, str] = {}
    workdir: str = ""
    stdin: str = ""
    stdout: str = ""
    stderr: str = ""
    ignore_error: bool = False


def encoded(steps: Iterable[Step]) -> tuple[str, ...]:
    """The values of the parameter `steps`: one JSON text, cut into pieces that each fit in a value."""
    text, size = msgspec.json.encode(list(steps)).decode(), one_value.MAX_CHARACTERS
    return tuple(text[start : start + size] for start in range(0, len(text), size))


def steps_of(values: Values) -> list[Step]:
    """Empty for a job with one command."""
    if "steps" not in values:
        return []
    if len(text := "".join(values["steps"]).encode()) > MAX_PLAN_BYTES:
        raise UsageError(f"the commands have over {MAX_PLAN_BYTES:,} bytes; put them in a script")
    try:
        return msgspec.json.decode(text, type=Annotated[list[Step], Meta(min_length=1, max_length=MAX_STEPS)])
    except msgspec.DecodeError as error:
        raise UsageError(
            f"`steps` is not a JSON list of 1 to {MAX_STEPS} steps: {str(error)[:200]}"
        ) from None


def check(values: Values) -> None:
    for other in ("arg", "env", "workdir", "conda"):
        if other in values:
            raise UsageError(f"`{other}` does not go with `steps`")
    steps = steps_of(values)
    if len(values.get("image", ())) != len(steps):
        raise UsageError("`image` must name an image for each step")
    for step in steps:
        _check_step(step)
    volumes = volumes_of(values)
    for output in values.get("output", ()):
        if not output.startswith("/") or ".." in output.split("/") or not output.strip("/."):
            raise UsageError(f"the output {one_value.quote(output)} is not an absolute path below /")
    for path in map(absolute, values.get("at") or values.get("input", ())):
        if volumes.isdisjoint((path, *path.parents)):
            raise UsageError(f"the input {one_value.quote(str(path))} is in no volume")


def _check_step(step: Step) -> None:
    if not step.command[0]:
        raise UsageError("a command's program is empty")
    for name in step.env:
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            raise UsageError(f"a variable cannot have the name {one_value.quote(name)}")
    paths = list(filter(None, (step.workdir, step.stdin, step.stdout, step.stderr)))
    for word in (*step.command, *step.env.values(), *paths):
        if "\0" in word or len(word.encode()) > MAX_ARGUMENT_BYTES:
            raise UsageError(
                f"{one_value.quote(word)} has a NUL character, or over {MAX_ARGUMENT_BYTES:,} bytes"
            )
    for path in paths:
        if not path.startswith("/"):
            raise UsageError(f"{one_value.quote(path)} is not an absolute path")


def absolute(text: str) -> PurePosixPath:
    """Check a path at which the job has a file or folder of its own."""
    path = PurePosixPath("/", text.lstrip("/"))
    problem = path_problem(str(path)[1:]) if text.startswith("/") else "it is not an absolute path"
    if not problem and path.parts[1] in RESERVED:
        problem = f"/{path.parts[1]} is reserved"
    if problem:
        raise UsageError(f"a job cannot have a file or folder at {one_value.quote(text)}: {problem}")
    return path


def volumes_of(values: Values) -> set[PurePosixPath]:
    return set(map(absolute, values.get("volume", ())))


def script(step: Step, number: int) -> str:
    """For the image's own /bin/sh. The user's variables are set here, inside the container."""
    redirections = [f"<{quote(step.stdin)}"] if step.stdin else []
    tails = []
    for descriptor, path in ((1, step.stdout), (2, step.stderr)):
        if path and descriptor == 2 and path == step.stdout:
            redirections.append("2>&1")
        elif path:
            redirections.append(f"{descriptor}>{quote(path)}")
            tails.append(
                f"[ ! -f {quote(path)} ] || tail -c {TAIL_BYTES} {quote(path)} >&{descriptor} 2>/dev/null"
            )
    now = '"$(date +%s 2>/dev/null)"'
    lines = [
        f"printf '[lidc: step {number} begins at %s]\\n' {now} >&2",
        "(",
        f"cd {quote(step.workdir)} || exit" if step.workdir else f'cd "${{{IMAGE_FOLDER}:-.}}" || exit',
        *(f"export {name}={quote(value)}" for name, value in step.env.items()),
        f"exec {join(step.command)} {' '.join(redirections)}",
        ")",
        "lidc_status=$?",
        *tails,
        f'printf "\\n[lidc: end of step {number}\'s output]\\n"',
        f"printf '\\n[lidc: step {number} exited with status %s at %s]\\n' $lidc_status {now} >&2",
        "exit 0" if step.ignore_error else "exit $lidc_status",
    ]
    return "\n".join(lines) + "\n"
