"""Writes an attempt's batch script and sbatch command, and reads how it ended from the files that it leaves.

Before a queued job moves to another cluster we must know that it never started, and `scancel` does not tell us. So
the script and the agent both try to create the symlink `claim`, which is atomic even on NFS. If the link is already
there, the script exits without running the program. This also keeps a requeued job from starting twice.
"""

import os
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from lidc_agent.apps.command import program_name
from lidc_agent.apps.definition import App
from lidc_agent.backends import counters, endings, environment, isolation, job_script
from lidc_agent.backends.containers import INSIDE
from lidc_agent.backends.interface import Exit, Task, Workspace
from lidc_agent.backends.isolation import Mechanism
from lidc_agent.backends.local.records import SETUP_READY, sync
from lidc_agent.backends.slurm import mpi
from lidc_agent.backends.slurm.jobs import JOB_PREFIX, Listed
from lidc_agent.backends.slurm.limits import Route, Target
from lidc_agent.backends.slurm.script import SCRIPT
from lidc_agent.backends.visibility import binds
from lidc_agent.backends.wrapping import Wrapping
from lidc_agent.protocol.codec import Model, decode, encode
from lidc_agent.protocol.resources import Resources

# Slurm's own words in slurm.out, for when it no longer lists the job.
_TOLD = (
    ("oom.kill|Exceeded job memory limit", "OUT_OF_MEMORY"),
    ("DUE TO TIME LIMIT", "TIMEOUT"),
    ("DUE TO PREEMPTION", "PREEMPTED"),
    ("DUE TO NODE FAILURE", "NODE_FAIL"),
    (r"\*\*\* JOB .* CANCELLED", "CANCELLED"),
)
# By exit status: Apptainer's own failure, and that of its starter.
_APPTAINERS_WORDS = {255: "FATAL:(.*)", 1: r"\A(?:\x1b\[\d+m)?ERROR  :(.*)"}
_LOSSES = {
    "PREEMPTED": "Slurm preempted it for another job",
    "NODE_FAIL": "its node failed",
    "BOOT_FAIL": "its node did not boot",
}
_BY_SCANCEL = "its admin cancelled the job in Slurm"


class Asked(Model, frozen=True):
    """What a job was submitted for."""

    target: Target
    size: Resources
    nodes: int
    runtime_s: int | None


class _Submitted(Model, frozen=True):
    program: str
    memory_mib: int
    runtime_s: int | None
    in_apptainer: bool
    mechanisms: tuple[Mechanism, ...] = ("none",)
    names_unseen_path: bool = False
    asked: Asked | None = None


class Unfit(NamedTuple):
    """A node on which none of the job's mechanisms worked, so that the job did not start."""

    node: str
    mechanisms: tuple[Mechanism, ...]


def mechanisms(app: App, wrapping: Wrapping) -> tuple[Mechanism, ...]:
    """The ways in which a node may isolate the app, the best first. A node may differ from the agent's machine."""
    if wrapping.uses_image(app) or wrapping.isolation.setting == "none":
        return ("none",)
    if wrapping.isolation.is_owner_only:
        return "bubblewrap", "landlock", "none"
    moves_a_folder = any(source != target for source, target in binds(app))
    if wrapping.isolation.setting == "bubblewrap" or app.offer.user_code or moves_a_folder:
        return ("bubblewrap",)
    return "bubblewrap", "landlock"


def prepare(
    task: Task,
    target: Target,
    route: Route,
    wrapping: Wrapping,
    avoided: Collection[str] = (),
) -> list[str]:
    """Write the attempt's files, and return the command that submits it to any node but the `avoided`. Blocks."""
    root, app, wanted = task.workspace.root.absolute(), task.app, task.resources
    choices, sandboxed = mechanisms(app, wrapping), wrapping.uses_sandbox(app)
    unseen = sandboxed and wrapping.view_of(app).names_unseen_path
    asked = Asked(Target(route.partitions, target.account, target.qos), wanted, task.nodes, route.runtime_s)
    submitted = _Submitted(
        program_name(app), wanted.memory_mib, task.runtime_s, wrapping.uses_image(app), choices, unseen, asked
    )
    (root / "plan.new").write_bytes(encode(submitted))
    (root / "plan.new").replace(root / "plan")
    # Each gets its first block now, so that the job can still write its few words after the disk has filled.
    for name in ("progress", "report", "exit.new"):
        (root / name).write_text("\n")
    (root / "job.sh").write_text(SCRIPT)
    job_script.install(task.workspace)
    task.workspace.create_streams()
    if task.nodes > 1:
        mpi.install(task)
    needs_alias = not all(wrapping.using(mechanism).has_own_mounts(app) for mechanism in choices)
    alias = environment.new_alias() if needs_alias else None
    (root / "alias").write_text(f"{alias}\n" if alias else "")
    for mechanism in choices:
        for kind, words in _commands(task, wrapping.using(mechanism), Workspace(alias or root)).items():
            (root / f"{mechanism}.{kind}").write_bytes(b"".join(os.fsencode(word) + b"\0" for word in words))
    (root / "command").write_text(" ".join(choices))
    if app.stdout:
        (task.workspace.work / app.stdout).parent.mkdir(parents=True, exist_ok=True)
    flags = {
        "job-name": JOB_PREFIX + task.workspace.name,
        "comment": task.owner,
        "chdir": root,
        "output": "slurm.out",
        "export": "ALL",
        "nodes": task.nodes,
        "ntasks": task.nodes,
        "ntasks-per-node": 1 if task.nodes > 1 else None,
        "cpus-per-task": wanted.cpu,
        "mem": route.asks_for_memory and f"{wanted.memory_mib}M",
        "gres": wanted.gpu and f"gpu:{wanted.gpu}",
        "time": route.runtime_s and -(-route.runtime_s // 60),
        "partition": ",".join(route.partitions),
        "exclude": ",".join(sorted(avoided)),
        "account": target.account,
        "qos": target.qos,
    }
    given = [f"--{flag}={value}" for flag, value in flags.items() if value]
    return ["sbatch", "--parsable", "--no-requeue", "--open-mode=append", *given, str(root / "job.sh")]


def _commands(task: Task, wrapping: Wrapping, aliased: Workspace) -> dict[str, list[str]]:
    """For one mechanism: its trial, the job's command, and what the other nodes of an MPI job run."""

    def wrapped(one: Task, progress_name: str, serves: bool) -> list[str]:
        progress = task.workspace.root.absolute() / progress_name
        command = wrapping.command(one, progress, aliased.tmp, with_job_script=not serves, keeps_stdin=serves)
        return wrapping.confined(command, one, progress)

    found = {"trial": isolation.trial(wrapping.isolation.mechanism)}
    if task.nodes > 1:
        seen = INSIDE if wrapping.has_own_mounts(task.app) else aliased
        task = mpi.on_first_node(task, seen)
        found["serve"] = wrapped(mpi.on_other_nodes(task, seen), "progress.nodes", serves=True)
    return found | {"command": wrapped(task, "progress", serves=False)}


def note_job_id(workspace: Workspace, job_id: str) -> None:
    """Only the id lets sacct find the job quickly, once squeue has forgotten it."""
    with suppress(OSError):
        (workspace.root / "slurm.id").write_text(job_id)


def job_id(workspace: Workspace) -> str:
    written = _read(workspace.root / "slurm.id")
    return written if written.isdigit() else ""


def asked(workspace: Workspace) -> Asked | None:
    try:
        return decode((workspace.root / "plan").read_bytes(), _Submitted).asked
    except OSError:
        return None


def forestall(workspace: Workspace) -> bool:
    """Make sure that the script has not begun and never will. False if it is too late."""
    claim = workspace.root / "claim"
    try:
        claim.symlink_to("agent")
    except (FileExistsError, FileNotFoundError):
        pass
    except OSError:
        # The disk has no room for a link. A script that claims from now on finds no command to run.
        with suppress(OSError):
            if not claim.is_symlink():
                (workspace.root / "command").unlink()
    if claim.is_symlink() and not _is_forestalled(workspace):
        return False
    with suppress(OSError):
        sync(str(workspace.root))
    return True


def _is_forestalled(workspace: Workspace) -> bool:
    claim = workspace.root / "claim"
    return claim.is_symlink() and os.readlink(claim) == "agent"


def started_at(workspace: Workspace) -> float | None:
    return endings.written_at(workspace.root / "progress") if has_started(workspace) else None


def has_started(workspace: Workspace) -> bool:
    return SETUP_READY in _read(workspace.root / "progress").split()


def timed(workspace: Workspace, ended: Exit, job: Listed | None) -> Exit:
    """Add what the job used, how long it ran and when it ended: by Slurm's own count, or else by its files."""
    if not has_started(workspace):
        return ended
    # The counters are those of one node.
    if (wanted := asked(workspace)) and wanted.nodes == 1:
        counted = "\n".join(_read(workspace.root / name) for name in ("report", "counters"))
        ended = replace(ended, used=counters.used(counted))
    if job and job.final and job.used_s:
        return replace(ended, ran_s=job.used_s, ended_at=job.ends_at, is_billed=True)
    # Slurm writes to slurm.out when it ends a job itself.
    progress = workspace.root / "progress"
    ran_s = max(endings.between(progress, workspace.root / name) for name in ("exit", "slurm.out"))
    if job and job.final:  # Slurm counted less than a second, so any more was spent suspended.
        return replace(ended, ran_s=min(ran_s, 1.0), ended_at=job.ends_at)
    return replace(ended, ran_s=ran_s, ended_at=endings.written_at(progress, ran_s))


def unfit(workspace: Workspace) -> Unfit | None:
    word, _, node = _read(workspace.root / "exit").strip().partition(" ")
    if word != "unfit":
        return None
    return Unfit(node, decode((workspace.root / "plan").read_bytes(), _Submitted).mechanisms)


def ending(workspace: Workspace, job: Listed | None) -> Exit | None:
    """How a job ended, once Slurm is done with it. None if it started, but left no record of its end."""
    root = workspace.root
    with suppress(OSError):
        os.listdir(root)  # Makes NFS forget that `exit` was not there.
    if not (root / "plan").exists():
        return endings.NO_TRACE
    submitted, told = decode((root / "plan").read_bytes(), _Submitted), _read(root / "slurm.out")
    state = next((state for words, state in _TOLD if re.search(words, told)), "")
    state = state if state == "OUT_OF_MEMORY" or job is None else job.state
    if state in _LOSSES:
        return Exit("lost", _LOSSES[state])
    if state == "CANCELLED":
        if _is_forestalled(workspace):  # It was we, before a restart.
            return endings.WITHDRAWN
        return Exit("withdrawn" if forestall(workspace) else "lost", _BY_SCANCEL, by_admin=True)
    if forestall(workspace):
        if job is None:
            return endings.NO_TRACE
        cause = "".join(told.splitlines()[-1:])[:300] or job.reason
        return endings.for_the_admin(
            f"Slurm could not start it, or its node cannot see the work folder ({cause})"
        )
    if state == "OUT_OF_MEMORY":
        return endings.out_of_memory(submitted.memory_mib)
    if state == "TIMEOUT":
        return endings.out_of_time((job and job.limit_s) or submitted.runtime_s)
    if refused := unfit(workspace):
        cause = "".join(told.splitlines()[:1])[-200:]
        return Exit("withdrawn", f"its node {refused.node} cannot isolate jobs ({cause})")
    written = _read(root / "exit").strip()
    if written.startswith("unstarted"):
        cause = "".join((told or _read(workspace.log)).splitlines()[-1:])[:300]
        return endings.for_the_admin(f"the job could not be started on one of its other nodes ({cause})")
    if not written.isdigit():
        return None
    ended = _exited(workspace, submitted, int(written))
    is_mpi = submitted.asked is not None and submitted.asked.nodes > 1
    if is_mpi and ended.outcome == "succeeded" and not mpi.has_launched(root):
        unused = "it started nothing on its other nodes; the command runs once, so begin it with mpirun"
        ended = replace(ended, note="; ".join(filter(None, (ended.note, unused))))
    if submitted.mechanisms == ("none",):
        return ended
    return endings.in_sandbox(ended, workspace.log, submitted.names_unseen_path)


def _exited(workspace: Workspace, submitted: _Submitted, status: int) -> Exit:
    root = workspace.root
    step = "".join(_read(root / "progress").split()[-1:])
    if step != SETUP_READY:
        name = "apptainer" if submitted.in_apptainer else submitted.program
        return endings.for_the_admin(endings.setup_failure(name, step, status))
    words = _APPTAINERS_WORDS.get(status) if submitted.in_apptainer else None
    if words and (fatal := re.search(words, _read(workspace.log))):
        return endings.for_the_admin(
            f"Apptainer could not start {submitted.program}: {fatal[1].strip()[:500]}"
        )
    return endings.exited(submitted.program, status, _read(root / "report"))


def _read(path: Path) -> str:
    """The file's end, or nothing."""
    try:
        with path.open("rb") as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - 8192))
            return file.read(8192).decode(errors="replace")
    except OSError:
        return ""
