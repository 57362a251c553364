"""A job, as programs and `--json` see it."""

from dataclasses import dataclass, field

from lidc_agent.protocol.jobs import Status


@dataclass(frozen=True, kw_only=True)
class Job:
    """A job at one moment. Ask the client again for a later one."""

    id: str
    app: str
    state: str
    """Pending, Running, Completed, Failed or Cancelled."""
    cluster: str | None
    reason: str
    exit_code: int | None
    attempts: int
    cached: bool
    outputs: tuple[str, ...]
    """The NDN names of the output files, up to the first 1,000."""
    provisional: bool
    """True if the job's home was out of touch, and this is the word of its runner or of the standby."""
    expected_at: float | None
    """When it is expected to finish, in seconds since 1970, once its home has seen the app run."""
    estimate: str
    advice: str
    batch: str | None
    sample: str | None
    warning: str
    """From `submit`: why the job has no copy at its home's standby."""
    parts: tuple[str, ...]
    """Of a gang that has been granted: the ids of its parts, which are jobs."""
    name: str | None
    labels: dict[str, str] = field(hash=False)
    params: dict[str, tuple[str, ...]] = field(hash=False)
    """As they were submitted. A local file has its name in the lake."""
    inputs: dict[str, tuple[str, ...]] = field(hash=False)
    """By file parameter: the NDN names of the datasets that it reads, or the `job:` names that it waits for."""
    command: str | None
    """Of `exec`: the command, quoted as for a shell, or the text of `shell`."""
    cpu: int | None
    """This and the next three are for each node, in the job's latest attempt. A batch has no size."""
    memory_mib: int | None
    disk_mib: int | None
    gpu: int | None
    nodes: int | None
    runtime_s: int | None
    max_memory_mib: int | None
    submitted_at: float
    started_at: float | None
    ended_at: float | None
    retry_of: str | None
    retried_as: str | None
    peak_memory_bytes: int | None
    """The most memory that its last attempt used. None until that has ended, or if its cluster cannot tell."""
    cpu_seconds: float | None
    """The CPU time of all that attempt's processes."""

    def output(self, path: str = "") -> str:
        """The name by which a later job takes one of its outputs. Of a batch, `path` is SAMPLE/FILE or a pattern."""
        return f"job:{self.id}/{path}".removesuffix("/")


@dataclass(frozen=True, kw_only=True)
class Why:
    """What `lidc why` shows."""

    job: Job
    history: tuple[tuple[float, str], ...]
    """What has happened to it, each with its time in seconds since 1970."""
    clusters: tuple[tuple[str, str], ...]
    """While it waits: each cluster that has its app, with what stands in its way there."""


def job_of(status: Status) -> Job:
    return Job(**{key: getattr(status, key) for key in Job.__dataclass_fields__})
