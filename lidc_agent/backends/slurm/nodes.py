"""Reads the nodes' sizes and free room from sinfo."""

import asyncio
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from lidc_agent.backends.slurm import commands
from lidc_agent.backends.slurm.commands import SlurmError
from lidc_agent.protocol.resources import UNLIMITED, Resources

_FIELDS = "NodeList Partition StateLong CPUsState Memory AllocMem FreeMem Gres GresUsed"
# These have no room for now. After the controller restarts, a node is unknown until it registers or is marked down.
_HELD = ("planned", "reserved", "blocked", "perfctrs", "unknown")
# A trailing * would mean that it does not respond. $ means that it is in a maintenance reservation.
_USABLE = re.compile(rf"(idle|mixed|allocated|completing|{'|'.join(_HELD)}|maint\w*)[~#%!+@^$-]?")
# For a node whose memory is neither configured nor reported.
_ASSUMED_MIB_PER_CPU = 1024


@dataclass(frozen=True)
class Node:
    """A node that is up. Two are equal if they can run the same jobs when idle."""

    size: Resources
    partitions: frozenset[str]
    # False if its RealMemory is left at 1. Slurm then refuses any job that asks for memory.
    has_real_memory: bool = True
    is_in_maintenance: bool = False
    free: Resources = field(default=Resources(), compare=False)


async def read(partitions: Collection[str], earlier: Mapping[str, Node]) -> dict[str, Node]:
    columns = ",".join(f"{column}:|" for column in _FIELDS.split())
    only = f"--partition={','.join(partitions)}"
    out = await commands.run("sinfo", "--noheader", "--Node", only, f"--Format={columns}")
    return await asyncio.to_thread(parse, out, earlier)


def parse(out: str, earlier: Mapping[str, Node]) -> dict[str, Node]:
    """By name. A node with no RealMemory is taken to have the most memory that was ever seen free on it."""
    nodes: dict[str, Node] = {}
    for line in out.splitlines():
        try:
            name, partition, state, cpus, memory, used, unused, gres, gres_used, _ = line.split("|")
            _, idle, _, total = map(int, cpus.split("/"))
            memory_mib, used_mib = int(memory), int(used)
        except ValueError:
            raise SlurmError(f"sinfo printed {line[:200]!r}; Slurm 20.11 or newer is needed") from None
        if not (found := _USABLE.fullmatch(state.replace("unknown*", "unknown"))):
            continue
        has_real_memory = memory_mib > 1
        if not has_real_memory:
            seen_mib = earlier[name].size.memory_mib if name in earlier else 0
            # Rounded, so that the size does not change with every poll.
            unused_mib = (commands.number(unused) or 0) // 1024 * 1024
            memory_mib, used_mib = max(seen_mib, unused_mib) or total * _ASSUMED_MIB_PER_CPU, 0
        size = Resources(total, memory_mib, UNLIMITED.disk_mib, _gpus(gres))
        free = size - Resources(total - idle, used_mib, 0, _gpus(gres_used))
        in_maintenance = found[1].startswith("maint") or state.endswith("$")
        if in_maintenance or found[1] in _HELD or state.endswith("-"):
            free = Resources()
        others = nodes[name].partitions if name in nodes else frozenset[str]()
        nodes[name] = Node(size, others | {partition.rstrip("*")}, has_real_memory, in_maintenance, free)
    return nodes


def _gpus(gres: str) -> int:
    """Count the GPUs in `gpu:4` or `gpu:a100:2(S:0-1),gpu:v100:1(IDX:0,2)`."""
    items = [item.split(":") for item in re.sub(r"\([^)]*\)", "", gres).split(",")]
    counts = (commands.number(item[-1]) for item in items if item[0] == "gpu")
    return sum(1 if count is None else count for count in counts)
