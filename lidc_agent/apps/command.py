"""Builds the argument list that starts a job, from its app and its checked values."""

import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PurePath

from lidc_agent.apps import placeholders, user_command
from lidc_agent.apps.definition import App
from lidc_agent.errors import UsageError
from lidc_agent.protocol.offer import FILE_TYPES
from lidc_agent.protocol.resources import Resources


def program(app: App, python: str = sys.executable) -> str:
    """The program to look for and to name in messages. No request can change it."""
    first = app.wraps or app.command[0]
    assert isinstance(first, str)
    return placeholders.fill(first, lambda _: python)


def program_name(app: App, python: str = sys.executable) -> str:
    """For messages only, since the user may have chosen it."""
    return app.shown_as or program(app, python)


def for_job(app: App, values: Mapping[str, tuple[str, ...]]) -> App:
    """The app as one job runs it. Only a user's own command changes anything."""
    if not app.offer.runs_commands:
        return app
    image = "{image}" if "image" in values else None
    shown_as = "the command" if "steps" in values else PurePath(values["arg"][0]).name[:100] or "the command"
    return replace(app, image=image, shown_as=shown_as, mounts=user_command.mounts(values))


def in_conda_prefix(app: App, prefix: Path) -> App:
    """The environment is activated first, so that the user's own variables have the last word."""
    activate = "/bin/sh", str(user_command.CONDA_PREFIX / ".lidc/activate")
    return replace(app, command=(*activate, *app.command), conda_prefix=prefix)


def image_of(app: App, values: Mapping[str, tuple[str, ...]]) -> str | None:
    """Of a job with steps, the first step's. Raises if the user has named any image that is not allowed."""
    if app.image_param is None:
        return app.site.image or app.image
    for image in values[app.image_param]:
        check_image(image)
    return values[app.image_param][0]


def check_image(image: str) -> None:
    """A user's choice can only be a registry's image, never a path or another kind of source."""
    if not re.fullmatch(r"[A-Za-z0-9][\w.:@-]*(/[\w.:@-]+)*", image, re.ASCII) or len(image) > 512:
        raise UsageError(f"{image[:100]!r} is not the name of an image, such as python:3.12-slim")


def is_pinned(image: str) -> bool:
    """Whether the name has a digest, and so always means the same image."""
    return bool(re.search(r"@sha256:[0-9a-f]{64}\Z", image))


def staged_paths(base_names: Sequence[str]) -> list[str]:
    """Where a parameter's files are in its folder. They are side by side, unless two have one name.

    Then each has a numbered folder, so that no program finds one sample's index beside another's file.
    """
    if len(set(base_names)) == len(base_names):
        return list(base_names)
    width = len(str(len(base_names)))
    return [f"{number:0{width}}/{name}" for number, name in enumerate(base_names, 1)]


def render(
    app: App,
    values: Mapping[str, tuple[str, ...]],
    *,
    inputs: PurePath,
    tmp: PurePath,
    resources: Resources,
    python: str = sys.executable,
) -> list[str]:
    """`values` come from `check_request`. The folders are absolute, and as the job will see them."""
    known: dict[str, tuple[str, ...]] = {
        "cpus": (str(resources.cpu),),
        "memory_mib": (str(resources.memory_mib),),
        "tmp": (str(tmp),),
        "python": (python,),
    }
    switched_off = set()
    for name, param in app.offer.params.items():
        given = values.get(name, ())
        if param.type in FILE_TYPES:
            given = tuple(str(inputs / name / path) for path in staged_paths(given))
        if param.type == "bool" and given == ("false",):
            switched_off.add(name)
        known[name] = given

    def applies(group: tuple[str, ...]) -> bool:
        return all(
            known[found.name] and not (found.is_switch and found.name in switched_off)
            for argument in group
            for found in placeholders.find(argument)
        )

    def expand(argument: str) -> tuple[str, ...]:
        found = placeholders.find(argument)
        if found and found[0].is_whole_argument:
            return () if found[0].is_switch else known[found[0].name]
        return (placeholders.fill(argument, lambda name: known[name][0]),)

    arguments: list[str] = []
    for item in app.command:
        if isinstance(item, str):
            arguments += expand(item)
        elif applies(item):
            arguments += (word for argument in item for word in expand(argument))
    return arguments
