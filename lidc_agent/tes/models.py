"""The documents of TES 1.1. Clients write null for a field that they leave out."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

FileType = Literal["FILE", "DIRECTORY"]
View = Literal["MINIMAL", "BASIC", "FULL"]
State = Literal[
    "UNKNOWN",
    "QUEUED",
    "INITIALIZING",
    "RUNNING",
    "PAUSED",
    "COMPLETE",
    "EXECUTOR_ERROR",
    "SYSTEM_ERROR",
    "CANCELED",
    "PREEMPTED",
    "CANCELING",
]

Line = Annotated[str, Meta(max_length=4096)]
Url = Annotated[str, Meta(max_length=8192)]
Gigabytes = Annotated[float, Meta(ge=0, le=2**30)]


class Document(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """A field that we do not know is refused, since we could not honour it."""


class Input(Document, frozen=True):
    path: Line
    url: Url | None = None
    type: FileType | None = None
    content: str | None = None
    name: str | None = None
    description: str | None = None
    # Only a hint.
    streamable: bool | None = None

    @property
    def is_inline(self) -> bool:
        return bool(self.content) or (self.content is not None and not self.url)


class Output(Document, frozen=True):
    path: Line
    url: Url
    type: FileType | None = None
    path_prefix: Line | None = None
    name: str | None = None
    description: str | None = None


class Executor(Document, frozen=True):
    image: str
    command: Annotated[tuple[str, ...], Meta(min_length=1)]
    workdir: Line | None = None
    stdin: Line | None = None
    stdout: Line | None = None
    stderr: Line | None = None
    env: dict[str, str] | None = None
    ignore_error: bool | None = None


class Resources(Document, frozen=True):
    cpu_cores: Annotated[int, Meta(ge=0, le=2**20)] | None = None
    ram_gb: Gigabytes | None = None
    disk_gb: Gigabytes | None = None
    preemptible: bool | None = None
    zones: Annotated[tuple[Line, ...], Meta(max_length=32)] | None = None
    backend_parameters: Annotated[dict[Line, Line | None], Meta(max_length=64)] | None = None
    backend_parameters_strict: bool | None = None


class Task(Document, frozen=True):
    executors: Annotated[tuple[Executor, ...], Meta(min_length=1)]
    name: Line | None = None
    description: str | None = None
    inputs: tuple[Input, ...] | None = None
    outputs: tuple[Output, ...] | None = None
    resources: Resources | None = None
    volumes: tuple[Line, ...] | None = None
    tags: Annotated[dict[Line, Line | None], Meta(max_length=128)] | None = None
    # The server sets these, so a client's values mean nothing.
    id: Any = None
    state: Any = None
    logs: Any = None
    creation_time: Any = None


class ExecutorLog(Document, frozen=True):
    exit_code: int
    start_time: str | None = None
    end_time: str | None = None
    stdout: str | None = None
    stderr: str | None = None


class OutputFileLog(Document, frozen=True):
    url: str
    path: str
    size_bytes: str


class TaskLog(Document, frozen=True):
    logs: tuple[ExecutorLog, ...]
    outputs: tuple[OutputFileLog, ...]
    metadata: dict[str, str] | None = None
    start_time: str | None = None
    end_time: str | None = None
    system_logs: tuple[str, ...] | None = None
