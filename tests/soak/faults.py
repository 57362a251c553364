"""What goes wrong. Each fault lasts as long as its coroutine."""

import asyncio
import logging
import math
from collections import Counter, defaultdict
from contextlib import contextmanager, suppress
from errno import EIO, ENOSPC

from lidc_agent.admin import backups, restore, retirement
from lidc_agent.errors import LidcError, Unwritable
from lidc_agent.host.clock import monotonic
from lidc_agent.net.name import generic, to_uri
from lidc_agent.net.packet import Interest
from lidc_agent.protocol.jobs import SUBMIT_MANY
from lidc_agent.protocol.request import COMPUTE
from simulator.disk import PLENTY_BYTES
from simulator.full_disk import writing_fails
from simulator.loop import Crash

log = logging.getLogger(__name__)

# From a hiccup to well past the shortest lease.
LONGEST_S = (0.3, 1.0, 5.0, 12.0)
OF_MACHINES = (
    *("kill", "crash", "crash", "power", "power", "power", "power_after_news"),
    *("freeze", "disk", "failed_sync", "full", "skew", "node", "queue"),
)
OF_LINKS = ("cut", "cut_one_way", "loss", "duplication", "reordering", "replay")
# Of each kind of request.
REPLAYED_AT_ONCE = 6


class WillNotStart(Exception):
    pass


@contextmanager
def _needed_to_start(machine):
    try:
        yield
    except LidcError as error:
        raise WillNotStart(f"{machine.name}: {error}") from error


async def _start(machine):
    with _needed_to_start(machine):
        await machine.start()


class Faults:
    def __init__(self, world, machines, random, overheard):
        self.counts = Counter()
        # The clusters whose state went back in time, or whose jobs passed to another, with the time of the backup.
        self.recovered, self.recovered_until = {}, {}
        self._world, self._machines, self._random, self._overheard = world, machines, random, overheard
        self._turns = {name: asyncio.Lock() for name in machines}
        self._news = {name: asyncio.Event() for name in machines}
        self._cuts, self._odds = [], Counter()
        # By receiver, and then by kind.
        self._recorded = defaultdict(lambda: defaultdict(list))
        world.wires.tap, world.wires.late_s = self._tap, self._late_s

    async def storm(self, shape, only=None):
        random = self._random
        kinds = random.choices(OF_MACHINES + OF_LINKS, k=random.randint(*shape.faults))
        kinds += random.choices([[], ["retire"], ["restore"]], [6, 3 * ("spare" in shape.clusters), 2])[0]
        kinds = kinds if only is None else only * shape.faults[1]
        async with asyncio.TaskGroup() as group:
            for kind in kinds:
                name, other = random.sample(list(self._machines), 2)
                timing = random.uniform(0, shape.storm_s), random.uniform(0, random.choice(LONGEST_S))
                group.create_task(self._strike(kind, "a" if kind == "retire" else name, other, *timing))

    async def _strike(self, kind, name, other, after_s, for_s):
        await asyncio.sleep(after_s)
        if kind in OF_LINKS:
            log.info("fault: %s of %s, or to %s, for %.2f s", kind, name, other, for_s)
            await getattr(self, kind)(name, other, for_s)
        else:
            async with self._turns[name]:
                if not self._machines[name].agent:
                    return
                log.info("fault: %s of %s, for %.2f s", kind, name, for_s)
                await getattr(self, kind)(self._machines[name], for_s)
        self.counts[kind] += 1

    async def kill(self, machine, for_s):
        await machine.kill()
        await asyncio.sleep(for_s)
        await _start(machine)

    async def crash(self, machine, for_s, stop=None):
        """Just before or just after one of its next writes."""
        left, dark, struck = self._random.randint(1, 12), self._world.wires.dark, asyncio.Event()

        def step(step):
            nonlocal left
            if struck.is_set() and step != "written":
                raise Unwritable("it has crashed")
            if not (left := left - 1):
                dark.add(machine.name)
                machine.process.pause()
                struck.set()
                raise Crash

        machine.disk.on_step = step
        with suppress(TimeoutError):
            await asyncio.wait_for(struck.wait(), 1.5)
        left = -1
        struck.set()
        dark.discard(machine.name)
        await (stop or machine.kill)()
        machine.disk.on_step = lambda step: None
        await asyncio.sleep(for_s)
        await _start(machine)

    async def power(self, machine, for_s):
        if self._random.random() < 0.5:  # The kernel writes out by itself, in its own time.
            machine.disk.files.flush_all()
        await self.crash(machine, for_s, machine.cut_power)

    def told(self, home):
        """A user has just heard from that home that her job has ended."""
        self._news[home].set()

    async def power_after_news(self, machine, for_s):
        """What a user has heard must last. A cut at a random write seldom comes in the moment that tests this."""
        self._news[machine.name].clear()
        with suppress(TimeoutError):
            await asyncio.wait_for(self._news[machine.name].wait(), 3)
        await machine.cut_power()
        await asyncio.sleep(for_s)
        await _start(machine)

    async def freeze(self, machine, for_s):
        machine.process.pause()
        await asyncio.sleep(for_s)
        machine.process.resume()

    async def disk(self, machine, for_s):
        odds = self._random.choice((0.2, 0.5, 1))

        def step(step):
            if step != "written" and self._random.random() < odds:
                raise (
                    Unwritable("the disk is full") if step == "write" else OSError(EIO, "Input/output error")
                )

        machine.disk.on_step = step
        await asyncio.sleep(for_s)
        machine.disk.on_step = lambda step: None

    async def failed_sync(self, machine, for_s):
        """One of its next commits fails at the sync, and then all do. After a restart, that commit is there."""
        left = iter(range(self._random.randint(0, 5), -1, -1))
        machine.disk.fails_sync = lambda: not next(left)
        await asyncio.sleep(1.5 + for_s)
        await machine.kill()
        machine.disk.mend()
        await _start(machine)

    async def full(self, machine, for_s):
        """Free space may not show it, as under a quota. The database may be on another disk, or have pages to spare."""
        random = self._random
        odds, stops_commits = random.choice((0.3, 1)), random.random() < 0.5

        def step(step):
            if step == "write" and stops_commits and random.random() < odds:
                raise Unwritable("the disk is full")
            if step == "sync" and random.random() < odds:
                raise OSError(ENOSPC, "No space left on device")

        machine.disk.on_step, machine.disk.room_bytes = step, random.choice((2 * 2**20, PLENTY_BYTES))
        with writing_fails(machine.process, lambda: random.random() < odds):
            await asyncio.sleep(for_s)
        machine.disk.on_step, machine.disk.room_bytes = lambda step: None, PLENTY_BYTES

    async def skew(self, machine, for_s):
        machine.host.skew_s = self._random.choice((-1, 1)) * self._random.choice((100, 600, 86400, 4e7))
        await asyncio.sleep(for_s)
        machine.host.skew_s = 0

    async def node(self, machine, for_s):
        machine.backend.lose_all()

    async def queue(self, machine, for_s):
        """Its nodes fill with other people's work, so jobs wait in its own queue, and homes move them elsewhere."""
        machine.backend.hold(queue_places=2)
        await asyncio.sleep(for_s)
        machine.backend.let_go()

    async def retire(self, machine, for_s):
        """The admin may be wrong: half of the time, the home is only cut off, and comes back."""
        spare, lost, dark = self._machines["spare"], self._random.random() < 0.5, self._world.wires.dark
        await machine.cut_power() if lost else dark.add(machine.name)
        await asyncio.sleep(for_s)
        self.recovered[machine.name], self.recovered_until[machine.name] = None, math.inf
        async with self._turns["spare"]:
            retirement.retire(
                spare.folder, retirement.lost_cluster(spare.folder, "main", spare.host)[0], spare.host
            )
            await self._reload(spare)
        await asyncio.sleep(for_s / 2)
        dark.discard(machine.name)

    async def restore(self, machine, for_s):
        """The backup is on the machine's own disk, so a power cut can damage it, and what is unpacked from it."""
        backups.back_up(machine.folder, backup := machine.root / "backup.tar")
        self.recovered[machine.name] = monotonic()
        await asyncio.sleep(for_s / 2)
        stop = self._random.choice((machine.kill, machine.cut_power))
        await stop()
        if self._random.random() < 0.5:
            for path in (machine.folder.database_path, *(machine.folder.lake / "blobs").glob("*")):
                path.unlink()
            machine.disk.files.flush_all()
        with _needed_to_start(machine):
            restore.stage_restore(machine.folder, backup)
        await stop()
        self.recovered_until[machine.name] = monotonic()
        await _start(machine)
        await self.replay(machine.name, None, for_s / 2)

    async def _reload(self, machine):
        while True:
            with suppress(LidcError):
                return await machine.reload()
            await asyncio.sleep(1)

    async def cut(self, one, other, for_s, one_way=False):
        alone = self._random.random() < 0.6
        cuts = [(one, name, one_way) for name in self._machines if name != one and (alone or name == other)]
        self._cuts += cuts
        self._recut()
        await asyncio.sleep(for_s)
        for cut in cuts:
            self._cuts.remove(cut)
        self._recut()

    async def cut_one_way(self, one, other, for_s):
        await self.cut(one, other, for_s, one_way=True)

    def _recut(self):
        self._world.wires.heal()
        for cut in self._cuts:
            self._world.wires.cut(*cut)

    async def _raise_odds(self, kind, for_s):
        self._odds[kind] += (percent := self._random.choice((5, 20, 40)))
        await asyncio.sleep(for_s)
        self._odds[kind] -= percent

    async def loss(self, one, other, for_s):
        await self._raise_odds("loss", for_s)

    async def duplication(self, one, other, for_s):
        await self._raise_odds("duplication", for_s)

    async def reordering(self, one, other, for_s):
        await self._raise_odds("reordering", for_s)

    async def replay(self, one, other, for_s):
        """A relay sends old requests again, also those that were lost. The agent may have restarted since."""
        await asyncio.sleep(for_s)
        faces = [face for face in self._world.wires.faces if face.remote == one != face.machine]
        for recorded in list(self._recorded[one].values()) if faces else ():
            for interest in self._random.sample(recorded, min(len(recorded), REPLAYED_AT_ONCE)):
                self._random.choice(faces).send(interest.with_nonce(self._random.randbytes(4)))

    def _record(self, sender, receiver, packet):
        """Users work on their agents' machines here. Elsewhere a relay could see their submissions too."""
        if isinstance(packet, Interest) and packet.signature:
            if packet.name[: len(COMPUTE)] == COMPUTE:
                self._recorded[receiver][COMPUTE].append(packet)
            elif sender != receiver or packet.name[-2:-1] == generic(SUBMIT_MANY.verb):
                self._recorded[receiver][packet.name[:-1]].append(packet)

    def calls(self):
        """How often each agent was sent each kind of request."""
        return {
            (receiver, to_uri(kind)): len(recorded)
            for receiver, kinds in self._recorded.items()
            for kind, recorded in kinds.items()
        }

    def _happens(self, kind):
        return self._odds[kind] and self._random.randrange(100) < self._odds[kind]

    def _late_s(self):
        return (
            self._random.uniform(0, self._random.choice((0.05, 1, 8))) if self._happens("reordering") else 0
        )

    def _tap(self, sender, receiver, packet):
        self._record(sender, receiver, packet)
        if sender != receiver:
            self._overheard(packet)
            if self._happens("loss"):
                return []
        if self._happens("duplication"):
            # With a nonce of its own, so that no forwarder takes it for a loop.
            again = packet.with_nonce(self._random.randbytes(4)) if isinstance(packet, Interest) else packet
            return [packet, again]
        return [packet]
