"""Runs Slurm's commands, and parses their output."""

import asyncio
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass

from lidc_agent.backends.interface import ComputeNode
from lidc_agent.errors import LidcError
from lidc_agent.protocol.resources import UNLIMITED, Resources

TIMEOUT_S = 120.0
JOB_PREFIX = "lidc-"
# A job inherits these from sbatch. Others, such as SBATCH_*, would change what the commands do.
_PASSED = ("PATH", "HOME", "USER", "LOGNAME", "SLURM_CONF", "SLURM_CONF_SERVER", "LD_LIBRARY_PATH")
_FINAL = (
    *("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL"),
    *("OUT_OF_MEMORY", "PREEMPTED", "REVOKED", "SPECIAL_EXIT", "TIMEOUT"),
)
_NODE_FIELDS = "NodeList Partition Available Time StateLong CPUsState Memory AllocMem Gres GresUsed"


@dataclass(frozen=True)
class Listed:
    """One of our jobs, as squeue shows it."""

    id: str
    state: str
    # While the job waits, this lists every partition that it was submitted to, with commas.
    partition: str
    reason: str

    @property
    def final(self) -> bool:
        return self.state in _FINAL


@dataclass(frozen=True)
class Partitions:
    names: tuple[str, ...] = ()
    nodes: tuple[ComputeNode, ...] = ()
    max_runtime_s: int | None = None
    # In the order of `nodes`.
    node_names: tuple[str, ...] = ()


async def run(*argv: str) -> str:
    env = {name: os.environ[name] for name in _PASSED if name in os.environ} | {"LC_ALL": "C"}
    pipe = asyncio.subprocess.PIPE
    try:
        process = await asyncio.create_subprocess_exec(
            *argv, env=env, stdin=asyncio.subprocess.DEVNULL, stdout=pipe, stderr=pipe, start_new_session=True
        )
    except OSError as error:
        raise LidcError(f"{argv[0]} cannot be run: {error.strerror}") from None
    try:
        async with asyncio.timeout(TIMEOUT_S):
            out, err = await process.communicate()
    except TimeoutError:
        raise LidcError(f"{argv[0]} timed out") from None
    finally:
        if process.returncode is None:
            process.kill()
            await process.wait()
    if process.returncode:
        lines = [re.sub(r"^\w+: error: ", "", line) for line in err.decode(errors="replace").splitlines()]
        raise LidcError(f"{argv[0]}: {'; '.join(dict.fromkeys(lines[-3:]))[:500] or 'it failed'}")
    return out.decode(errors="replace")


async def our_jobs() -> dict[str, Listed]:
    """Our jobs, by workspace name. Slurm goes on listing an ended job for some minutes."""
    out = await run(
        "squeue", "--noheader", "--all", f"--user={os.getuid()}", "--states=all", "--format=%j|%i|%T|%P|%r"
    )
    jobs: dict[str, Listed] = {}
    for fields in (line.split("|", 4) for line in out.splitlines()):
        if len(fields) == 5 and fields[0].startswith(JOB_PREFIX):
            name, job = fields[0].removeprefix(JOB_PREFIX), Listed(*fields[1:])
            if name not in jobs or jobs[name].final:
                jobs[name] = job
    return jobs


async def partitions(wanted: Sequence[str]) -> Partitions:
    columns = ",".join(f"{field}:|" for field in _NODE_FIELDS.split())
    only = [f"--partition={','.join(wanted)}"] if wanted else []
    out = await run("sinfo", "--noheader", "--Node", *only, f"--Format={columns}")
    return await asyncio.to_thread(read_partitions, out, wanted)


def read_partitions(out: str, wanted: Sequence[str]) -> Partitions:
    nodes: dict[str, ComputeNode] = {}
    limits_s: dict[str, int | None] = {}
    for line in out.splitlines():
        try:
            name, partition, available, limit, state, cpus, memory, used, gres, gres_used, _ = line.split("|")
            _, idle, _, total = map(int, cpus.split("/"))
            size = Resources(total, int(memory), UNLIMITED.disk_mib, _gpus(gres))
            free = Resources(idle, *(size - Resources(0, int(used), 0, _gpus(gres_used))).amounts()[1:])
            limit_s = _seconds(limit)
        except ValueError:
            raise LidcError(f"sinfo printed {line[:200]!r}; Slurm 20.11 or newer is needed") from None
        if not (wanted or partition.endswith("*")):
            continue
        limits_s[partition.rstrip("*")] = limit_s
        # A trailing * means not responding, and $ in maintenance. Planned and reserved nodes are spoken for.
        if available == "up" and (
            found := re.fullmatch(r"(idle|mixed|allocated|completing|planned|reserved)[~#%!+@^-]?", state)
        ):
            spoken_for = found[1] in ("planned", "reserved") or state.endswith("-")
            nodes[name] = ComputeNode(size, Resources() if spoken_for else free)
    missing = [name for name in wanted if name not in limits_s]
    if missing or not limits_s:
        name = missing[0] if missing else "that is the default"
        raise LidcError(f"Slurm has no partition {name}; set `partition` under [slurm] to one from `sinfo`")
    longest_s = None if None in limits_s.values() else max(filter(None, limits_s.values()), default=None)
    return Partitions(tuple(limits_s), tuple(nodes.values()), longest_s, tuple(nodes))


def _gpus(gres: str) -> int:
    """Count the GPUs in `gpu:4` or `gpu:a100:2(S:0-1),gpu:v100:1(IDX:0,2)`."""
    items = [item.split(":") for item in re.sub(r"\([^)]*\)", "", gres).split(",")]
    return sum(int(item[-1]) if item[-1].isdigit() else 1 for item in items if item[0] == "gpu")


def _seconds(limit: str) -> int | None:
    """Parse `[[days-]hours:]minutes:seconds`."""
    if limit.lower() in ("infinite", "n/a"):
        return None
    parts = reversed(re.split("[-:]", limit))
    return sum(int(part) * unit for part, unit in zip(parts, (1, 60, 3600, 86400), strict=False))
