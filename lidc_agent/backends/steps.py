"""Turns an attempt with several steps into what a backend starts for each of them."""

from dataclasses import replace

from lidc_agent.apps import steps
from lidc_agent.apps.user_command import MOUNTS
from lidc_agent.backends.containers import INSIDE
from lidc_agent.backends.interface import Task, Workspace


def has_steps(task: Task) -> bool:
    return task.app.offer.runs_commands and "steps" in task.values


def split(task: Task) -> list[Task]:
    """A task for each step, with one image and one command. They share the workspace."""
    if not has_steps(task):
        return [task]
    return [
        replace(
            task,
            app=replace(task.app, command=("/bin/sh", str(INSIDE.inputs / _script_name(number)))),
            values={"image": (image,)},
        )
        for number, image in enumerate(task.values["image"], 1)
    ]


def install(workspace: Workspace, values: steps.Values) -> None:
    """Write the steps' scripts, and create the volumes that no input has. Blocks."""
    (workspace.root / MOUNTS).mkdir(exist_ok=True)
    workspace.mirror_mark.touch()
    for volume in sorted(steps.volumes_of(values)):
        if not (place := workspace.work / volume.relative_to("/")).exists():
            place.mkdir(parents=True)
    for number, step in enumerate(steps.steps_of(values), 1):
        (workspace.inputs / _script_name(number)).write_bytes(steps.script(step, number).encode())


def _script_name(number: int) -> str:
    """It goes among the inputs, which no step can write to."""
    return f".step-{number}.sh"
