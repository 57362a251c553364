"""A simulated overlay: clusters that are set up, joined and allowed by the same code as real ones."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable, Mapping
from itertools import count, pairwise, permutations
from pathlib import Path
from random import Random
from typing import Any, TypeVar
from unittest.mock import patch

import tomlkit

from lidc_agent.admin import init, membership, partners
from lidc_agent.agent.wiring import Agent
from lidc_agent.client.asynchronous import AsyncClient
from lidc_agent.client.session import Session, over_network
from lidc_agent.errors import Unreachable
from lidc_agent.folder.layout import Folder
from lidc_agent.host.clock import monotonic
from lidc_agent.net.endpoint import Endpoint
from lidc_agent.net.face import Face, Scope
from lidc_agent.protocol.admin import RELOAD
from lidc_agent.protocol.calls import Nothing
from lidc_agent.protocol.identity import Role
from lidc_agent.protocol.resources import Resources
from lidc_agent.trust.chain import Identity
from lidc_agent.trust.invitations import InvitationToken, Kind
from simulator.backend import APP, SimBackend
from simulator.disk import SimStorage
from simulator.durability import Durability
from simulator.host import EPOCH, SimHost
from simulator.loop import Process, VirtualLoop
from simulator.network import SimNetwork, Wires

T = TypeVar("T")
NODE = Resources(4, 16 * 1024, 100 * 1024)

# No HTTP is served, but an agent makes tokens only if it has a URL to give with them.
HTTP_URL = "http://127.0.0.1:1"


class Machine:
    """One folder: a cluster's or, if it never starts an agent, a user's."""

    def __init__(self, world: "World", name: str, nodes: tuple[Resources, ...] = (NODE,)) -> None:
        self.name = name
        self.address = f"{name}:1"
        self.host = SimHost(f"{world.seed}/{name}", world.shared)
        self.backend = SimBackend(nodes)
        self.disk = SimStorage()
        self.process = Process()
        self.root = world.root / name
        self.agent: Agent | None = None
        self._world = world
        world.machines[name] = self

    @property
    def folder(self) -> Folder:
        return Folder(self.root, self.disk)

    async def start(self) -> None:
        network = SimNetwork(self._world.wires, self.name, self.folder.keystore.identity("agent").key.der)
        agent = Agent(self.folder, self.host, network, self.backend, HTTP_URL)
        await asyncio.create_task(agent.start(), context=self.process.context.copy())
        self.agent = agent

    async def kill(self) -> None:
        """Stopping writes and sends nothing, so to the rest it is a crash."""
        if agent := self.agent:
            self.agent = None
            self.process.context.copy().run(agent.overlay.endpoint.forwarder.close)
            self.process.resume()
            await agent.stop()

    def may_lose_power(self) -> None:
        """From now on, `cut_power` damages whatever is written and not flushed."""
        self.disk.files = self.backend.files = Durability(
            self.root, Random(f"{self._world.seed}/{self.name}")
        )

    async def cut_power(self) -> None:
        """Also ends its jobs, and says nothing to its peers."""
        self._world.wires.dark.add(self.name)
        await self.kill()
        self.backend.lose_all(with_queue=True)
        self.disk.lose_unflushed()
        self._world.wires.dark.remove(self.name)

    def invite(self, kind: Kind = "org", name: str | None = None, valid_s: int = 3600) -> InvitationToken:
        return membership.invite(self.folder, kind, name, valid_s, self.host)

    async def join(self, token: InvitationToken) -> None:
        network = SimNetwork(self._world.wires, self.name)
        await membership.join(self.folder, token, "ada", init.Choices(self.address), network, self.host)
        await self.reload()

    async def allow(self, org: str, terms: str | None = None) -> None:
        """`terms` is the policy file after its key. Without it, both directions are open."""
        folder = self.folder
        found = partners.find_org(folder, membership.stored_view(folder, self.host), org, None)
        partners.allow(folder, found, partners.Allowance())
        if terms is not None:
            folder.storage.write(partners.policy_path(folder, org), f'key = "{found.key}"\n{terms}'.encode())
        await self.reload()

    async def reload(self) -> None:
        if self.agent:
            await self.session("agent").call(RELOAD, Nothing())

    def session(self, role: Role = "user", via: "Machine | None" = None) -> Session:
        me, wires = self.folder.keystore.credential(role), self._world.wires
        folder, network = self.folder, SimNetwork(wires, self.name)
        if via or folder.agents:
            dial = over_network(folder, via.address if via else None, me, network, self.host)
            self._world.sessions.append(Session(me, dial, self.host, folder.keystore))
        else:
            self._world.sessions.append(Session(me, self._local, self.host))
        return self._world.sessions[-1]

    def client(self, via: "Machine | None" = None) -> AsyncClient:
        client = AsyncClient(self.root)
        vars(client)["_session"] = self.session(via=via)
        return client

    async def _local(self, endpoint: Endpoint) -> tuple[Face, Identity]:
        if self.agent is None:
            raise Unreachable(f"no agent is running on {self.name}")
        near, far = self._world.wires.connect(self.name, self.name)
        far.scope, far.wide, far.context = Scope.LOCAL, True, self.process.context
        endpoint.forwarder.attach(near)
        self.agent.overlay.endpoint.forwarder.attach(far)
        return near, self.agent.overlay.credential.identity


class World:
    def __init__(self, root: Path, seed: int) -> None:
        self.root, self.seed = root, seed
        self.wires = Wires()
        self.machines: dict[str, Machine] = {}
        self.sessions: list[Session] = []
        # Records that have been parsed and whose signatures hold, and layouts.
        self.shared: dict[Hashable, Any] = {}

    async def org(
        self,
        name: str,
        offers: bool = True,
        nodes: tuple[Resources, ...] = (NODE,),
        settings: Mapping[str, object] | None = None,
        org: str | None = None,
    ) -> Machine:
        """Found an org, called `name` unless `org` is given, and start its cluster `main`."""
        machine = Machine(self, name, nodes)
        folder = machine.folder
        init.create_org(folder, org or name, "main", "ada", init.Choices(machine.address), machine.host)
        written = {"listen": machine.address} | dict(settings or {})
        folder.settings_path.write_text(tomlkit.dumps({k: v for k, v in written.items() if v is not None}))
        if offers:
            (folder.apps / "work.toml").write_text(APP)
        await machine.start()
        return machine

    async def connect(self, *machines: Machine, allow: bool = True) -> None:
        """Each invites the next. Returns when all see each other alive."""
        for inviter, guest in pairwise(machines):
            await guest.join(inviter.invite())
        await until(lambda: all(sees(one, other) == "alive" for one, other in permutations(machines, 2)))
        for one, other in permutations(machines, 2) if allow else ():
            await one.allow(other.folder.keystore.identity("agent").principal.org.name)
        await asyncio.sleep(1)


def sees(machine: Machine, other: Machine) -> str | None:
    """The other's state in this one's view."""
    assert machine.agent
    for peer, cluster in machine.agent.overlay.view.clusters.items():
        if cluster.profile.addresses == (other.address,) or (other.agent and other.agent.overlay.me == peer):
            return "left" if cluster.profile.left else cluster.liveness.state
    return None


async def until(condition: Callable[[], object], within_s: float = 120) -> float:
    """Let time pass until the condition holds, and return how much did."""
    began = monotonic()
    async with asyncio.timeout(within_s):
        while not condition():
            await asyncio.sleep(0.05)
    return monotonic() - began


def simulate(scenario: Callable[[World], Awaitable[T]], root: Path, seed: int = 0) -> T:
    async def run() -> T:
        world = World(root, seed)
        try:
            return await scenario(world)
        finally:
            for session in world.sessions:
                await session.close()
            for machine in world.machines.values():
                await machine.kill()

    # python-ndn takes a certificate's version from the real clock. That would change the length of its signature from
    # run to run, and with it the size of packets.
    versions = count(EPOCH * 1000)
    with (
        patch("ndn.app_support.security_v2.timestamp", lambda: next(versions)),
        asyncio.Runner(loop_factory=VirtualLoop) as runner,
    ):
        return runner.run(run())
