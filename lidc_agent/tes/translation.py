"""Turns a task into a request for the app `command`, and the job's results into the task's outputs. No I/O."""

import json
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

from msgspec.structs import replace

from lidc_agent.apps import steps, user_command
from lidc_agent.apps.command import check_image
from lidc_agent.apps.steps import Step, absolute
from lidc_agent.apps.values import quote
from lidc_agent.client.jobs.submission import check_limits
from lidc_agent.errors import UsageError
from lidc_agent.matching.rules import expression
from lidc_agent.protocol.data import Listing
from lidc_agent.protocol.request import COMMAND_APP, MAX_NAME_CHARS, Request, with_setting
from lidc_agent.runner import globbing
from lidc_agent.tes.models import Output, Resources, Task

BACKEND_PARAMETERS = ("time", "gpu", "retries", "require", "rank")
# An image has its own files under these, so we mount as little as we can there. Elsewhere the whole top folder is a
# volume: the image is read-only, and engines count on writing beside their files.
_IMAGES_OWN = re.compile(r"app|s?bin|boot|etc|home|lib(32|64|x32)?|opt|root|run|srv|usr|var")


def accepted(task: Task) -> tuple[Task, list[str]]:
    """The task as it is stored, and warnings for its log. Raises UsageError for what cannot be honoured."""
    warnings = []
    tags = task.tags and {key: value for key, value in task.tags.items() if value is not None}
    task = replace(task, tags=tags, id=None, state=None, logs=None, creation_time=None)
    if (resources := task.resources) and (given := resources.backend_parameters):
        unknown = [key for key in given if key.lower() not in BACKEND_PARAMETERS]
        problem = (
            f"the backend parameters {', '.join(map(quote, unknown))} are not supported; "
            f"this service takes {', '.join(BACKEND_PARAMETERS)}"
        )
        if unknown and resources.backend_parameters_strict:
            raise UsageError(problem)
        warnings += [f"warning: {problem}"] if unknown else []
        known = {key: value for key, value in given.items() if key not in unknown and value is not None}
        if len({key.lower() for key in known}) < len(known):
            raise UsageError("a backend parameter is given twice; their names ignore case")
        task = replace(task, resources=replace(resources, backend_parameters=known))
    if resources and resources.preemptible is False:
        warnings.append("warning: `preemptible` has no effect; a job that a cluster preempts starts again")
    for one in task.inputs or ():
        if not (one.is_inline or one.url):
            raise UsageError(f"the input {quote(one.path)} needs a `url` or a `content`")
        if one.is_inline and one.type == "DIRECTORY":
            raise UsageError(f"the input {quote(one.path)} has a `content`, so it cannot be a DIRECTORY")
    request = request_of(task, ["input"] * len(task.inputs or ()))
    check_limits(request)
    user_command.check(request.params)
    return task, warnings


def request_of(task: Task, inputs: Sequence[str]) -> Request:
    """`inputs` are the names in the lake of the task's inputs."""
    for executor in task.executors:
        check_image(executor.image)
    plan = [
        Step(
            one.command,
            one.env or {},
            one.workdir or "",
            one.stdin or "",
            one.stdout or "",
            one.stderr or "",
            bool(one.ignore_error),
        )
        for one in task.executors
    ]
    params = {
        "steps": steps.encoded(plan),
        "image": tuple(executor.image for executor in task.executors),
        "input": tuple(inputs),
        "at": tuple(one.path for one in task.inputs or ()),
        "output": tuple(dict.fromkeys("/" + "/".join(_pattern(one)) for one in task.outputs or ())),
        "volume": tuple(sorted(map(str, _volumes(task)))),
    }
    name = "".join(filter(str.isprintable, task.name or ""))[:MAX_NAME_CHARS]
    request = Request(
        COMMAND_APP, params={key: values for key, values in params.items() if values}, name=name
    )
    return _sized(request, task.resources or Resources())


def _sized(request: Request, resources: Resources) -> Request:
    """Engines mean GiB by a gigabyte, and write 0 for "not given"."""
    request = replace(
        request,
        cpu=resources.cpu_cores or None,
        memory_mib=math.ceil((resources.ram_gb or 0) * 1024) or None,
        disk_mib=math.ceil((resources.disk_gb or 0) * 1024) or None,
    )
    zones = (json.dumps(zone, ensure_ascii=False) for zone in resources.zones or () if zone)
    conditions = [" || ".join(f"TARGET.Org == {zone} || TARGET.Cluster == {zone}" for zone in zones)]
    for key, value in (resources.backend_parameters or {}).items():
        if key.lower() == "require":
            conditions.append(expression(value or "true", key).text)
        elif key.lower() == "rank":
            request = replace(request, rank=expression(value or "0", key).text)
        else:
            request = with_setting(request, key.lower(), value or "")
    return replace(request, require=" && ".join(f"({text})" for text in conditions if text))


def _volumes(task: Task) -> set[PurePosixPath]:
    """The folders that exist when the first executor starts. The outermost are mounted, as is a lone input."""
    folders = set(map(absolute, task.volumes or ()))
    for executor in task.executors:
        folders.update(_folder_of(path) for path in (executor.stdout, executor.stderr) if path)
    folders.update(map(_folder_for, task.outputs or ()))
    inputs = [absolute(one.path) for one in task.inputs or ()]
    implied = {*folders.difference(map(absolute, task.volumes or ())), *inputs}
    tops = {PurePosixPath(*path.parts[:2]) for path in implied if not _IMAGES_OWN.fullmatch(path.parts[1])}
    folders |= tops
    folders |= {path for path in inputs if folders.isdisjoint(path.parents)}
    # Any other working folder is the image's.
    workdirs = (PurePosixPath(one.workdir) for one in task.executors if one.workdir)
    return folders | {absolute(str(path)) for path in workdirs if not folders.isdisjoint(path.parents)}


def _folder_of(text: str) -> PurePosixPath:
    if len((path := absolute(text)).parts) == 2:
        raise UsageError(f"{quote(text)} cannot be written, since an image is read-only; put it in a folder")
    return path.parent


def _folder_for(output: Output) -> PurePosixPath:
    if not has_wildcards(output):
        return absolute(output.path) if output.type == "DIRECTORY" else _folder_of(output.path)
    parts = _pattern(output)
    depth = next(index for index, part in enumerate(parts) if globbing.has_wildcard(part))
    fixed = PurePosixPath("/", *map(globbing.unescape, parts[:depth]))
    if output.path_prefix is None:
        raise UsageError(f"the output {quote(output.path)} has wildcards, so it needs a `path_prefix`")
    # Each match must begin with the prefix, so that cannot reach past the first wildcard.
    lead = re.split(r"[*?[]", globbing.unescape(parts[depth]))[0]
    start = f"{str(fixed).rstrip('/')}/{lead}"
    if not start.startswith(_prefix_of(output)):
        raise UsageError(f"the output {quote(output.path)} does not begin with its `path_prefix`")
    for part in parts:
        globbing.name_matcher(part)
    return _folder_of(f"{fixed}/*".replace("//", "/"))


def _prefix_of(output: Output) -> str:
    """Spelt like the paths of the results."""
    return re.sub(r"/(\.?/)+", "/", output.path_prefix or "")


def has_wildcards(output: Output) -> bool:
    """With no `path_prefix`, as from Nextflow, brackets are part of a name."""
    return globbing.has_wildcard(output.path) and (
        output.path_prefix is not None or not {"*", "?"}.isdisjoint(output.path)
    )


def _pattern(output: Output) -> list[str]:
    """In the syntax of a job's outputs. POSIX has neither braces nor `**`."""
    parts = absolute(output.path).parts[1:]
    if not has_wildcards(output):
        return [re.sub(r"[*?[\\{]", r"\\\g<0>", part) for part in parts]
    posix = {"{": "\\{", "*": "*"}
    return [re.sub(r"\\.|\{|\*+", lambda found: posix.get(found[0][0], found[0]), part) for part in parts]


class Match(NamedTuple):
    """A file or an empty folder that belongs to an output."""

    # In the job's results.
    path: str
    # Below the output's URL. Empty if it is the output itself.
    inner: str
    is_folder: bool


def matches(output: Output, results: Listing) -> Iterator[Match]:
    found = [(entry.path, False) for entry in results.entries] + [
        (path, True) for path in results.empty_folders
    ]
    if not has_wildcards(output):
        own = str(absolute(output.path))[1:]
        for path, is_folder in found:
            if path == own or path.startswith(f"{own}/"):
                yield Match(path, path[len(own) + 1 :], is_folder)
        return
    matchers, prefix = list(map(globbing.name_matcher, _pattern(output))), _prefix_of(output)
    for path, is_folder in found:
        parts = path.split("/")
        if len(parts) >= len(matchers) and all(
            fits(part) for fits, part in zip(matchers, parts, strict=False)
        ):
            yield Match(path, f"/{path}".removeprefix(prefix).lstrip("/"), is_folder)
