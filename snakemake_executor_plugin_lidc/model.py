"""What is sent for a step. These are plain values, so that no other thread touches Snakemake's objects."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

# The plugin's own files, both in the user's working folder and in a job's.
OWN_FOLDER = ".snakemake/lidc"
# A job sees the cluster's own files in these.
_SYSTEM_FOLDERS = {"bin", "sbin", "lib", "lib32", "lib64", "usr", "etc", "opt", "dev", "proc", "sys"}


@dataclass(frozen=True)
class Step:
    """One job of Snakemake's. Its paths are as `normal` gives them."""

    # The words that start a shell, and the text that it runs.
    shell: Sequence[str]
    command: str
    env: Mapping[str, str]
    inputs: Sequence[str]
    outputs: Sequence[str]
    logs: Sequence[str]
    # Files and folders that it names, and does not declare.
    undeclared: Sequence[str] = ()
    # Files that were made for it, such as its script with Snakemake's preamble, by their paths in the job.
    generated: Mapping[str, bytes] = field(default_factory=dict)
    # Among the outputs: named pipes, those that are flagged `touch`, and those that last only while it runs.
    pipes: Sequence[str] = ()
    touched: Sequence[str] = ()
    services: Sequence[str] = ()
    # The outputs flagged `touch` that are folders.
    touched_folders: Sequence[str] = ()
    # Outputs that are flagged `update`, and exist. They are among its inputs too.
    updated: Sequence[str] = ()
    # Undeclared files to which it only adds. It starts with none, and what it writes is added to the user's.
    appended: Sequence[str] = ()
    # The user's folders that its paths lead through, such as `workflow` in `workflow/../config/x`.
    folders: Sequence[str] = ()
    # Only its declared outputs are kept.
    is_shadow: bool = False
    # It is Python that imports Snakemake.
    needs_library: bool = False
    # With `benchmark:`, where its times go in the job, how often it runs, and what takes the times in seconds.
    times_path: str | None = None
    repeats: int = 1
    write_benchmark: Callable[[list[float]], None] | None = None

    def may_use(self, path: str) -> bool:
        files = {*self.inputs, *self.outputs, *self.logs, *self.undeclared}
        return os.path.basename(path) in self.command or not files.isdisjoint((path, *ancestors(path)))


@dataclass(frozen=True)
class Software:
    conda_file: str | None = None
    image: str | None = None
    # A conda package such as `python=3.12`, and what pip adds to it.
    python: str | None = None
    pip: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Task:
    """One lidc job. Its layers run in order, and the steps of a layer at the same time."""

    layers: Sequence[Sequence[Step]]
    software: Software
    # For `exec`: its name, size, requirement and variables.
    options: Mapping[str, Any]
    # Temporary files that nothing outside the job reads.
    unneeded: Sequence[str] = ()
    keeps_incomplete: bool = False
    # What to tell the user if it fails.
    hint: str = ""

    @property
    def steps(self) -> list[Step]:
        return [step for layer in self.layers for step in layer]

    @property
    def logs(self) -> list[str]:
        return [path for step in self.steps for path in step.logs]

    @property
    def products(self) -> list[str]:
        """The declared files that come back."""
        left = {*self.unneeded, *(path for step in self.steps for path in (*step.pipes, *step.services))}
        return [path for step in self.steps for path in (*step.outputs, *step.logs) if path not in left]

    @property
    def updated(self) -> list[str]:
        return [path for step in self.steps for path in step.updated]

    @property
    def appended(self) -> set[str]:
        """Those that no other step of the job uses in another way."""
        return {
            path
            for step in self.steps
            for path in step.appended
            if all(path in one.appended or not one.may_use(path) for one in self.steps)
        }

    def sent_back_as(self, path: str) -> str:
        """Only what is new in a job's working folder comes back, so other products move to a new place there."""
        if os.path.isabs(path):
            return f"{OWN_FOLDER}/outside{path}"
        return f"{OWN_FOLDER}/updated/{path}" if path in self.updated else path


def normal(path: str | os.PathLike[str]) -> str:
    """Relative if it is in the working folder, and otherwise absolute."""
    inner = os.path.relpath(path)
    return os.path.abspath(path) if inner.partition("/")[0] == ".." else inner


def is_system_path(path: str) -> bool:
    return path.startswith("/") and path.split("/")[1] in _SYSTEM_FOLDERS


def ancestors(path: str) -> list[str]:
    found = []
    while (path := os.path.dirname(path)) not in ("", "/"):
        found.append(path)
    return found
