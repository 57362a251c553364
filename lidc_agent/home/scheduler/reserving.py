"""Asking one cluster for room on behalf of a line, and remembering its refusals."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from lidc_agent.errors import LidcError, Unreachable
from lidc_agent.home.scheduler.demands import open_reservation, sign_demand
from lidc_agent.home.scheduler.queue import Queue, Remembered, Spot
from lidc_agent.home.scheduler.terms import AFTER_FAILURE_S, stamp
from lidc_agent.host.clock import monotonic
from lidc_agent.host.tasks import Changes, Tasks
from lidc_agent.matching.quotas import NO_QUOTA
from lidc_agent.overlay.node import Node
from lidc_agent.protocol import placement
from lidc_agent.protocol.calls import HOLD_S
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.placement import Refusal, Reservation, Reserve
from lidc_agent.protocol.request import demand_name, home_tag

# Refusals are tried again this often: it renews demand, and notices rules that turn with the hour.
ASK_AGAIN_S = placement.DEMAND_S * 0.75
RESERVE_TIMEOUT_S = 2.5
_IN_TURN = Refusal("it is busy, and calls jobs in turn", busy=True)


class Reserver:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._tasks = Tasks()
        self._asking: Counter[Principal] = Counter()
        self._answers = Changes()

    async def close(self) -> None:
        await self._tasks.close()

    @contextmanager
    def asking(self, peer: Principal) -> Iterator[None]:
        self._asking[peer] += 1
        try:
            yield
        finally:
            self._asking[peer] -= 1
            self._answers.notify(peer)

    async def answered(self, peer: Principal) -> None:
        """Its call back may have overtaken its answer to us."""
        await self._answers.until(lambda: not self._asking[peer], HOLD_S, peer)

    def remember(self, line: Queue, spot: Spot, refusal: Refusal, for_s: float = ASK_AGAIN_S) -> None:
        if cluster := self._node.view.clusters.get(spot[0]):
            line.refusals[spot] = Remembered(refusal, monotonic() + for_s, stamp(cluster))

    async def reserve(self, line: Queue, spot: Spot, forward: bool) -> tuple[Principal, Reservation] | None:
        node, peer = self._node, spot[0]
        demand, wire = sign_demand(node, line, spot[1], line.fits[spot][1].max_runtime_s)
        asked = tuple({home_tag(other): None for other, option in line.refusals if option == spot[1]})
        # A peer that forwarded to a cluster which we cannot use is asked to answer for itself.
        hops = placement.MAX_HOPS if forward and peer not in line.misled_by else 0
        user = None if line.fits[spot][0].terms.user_quota == NO_QUOTA else line.owner.name
        reserve = Reserve(wire, hops, asked[: placement.MAX_ASKED - placement.MAX_HOPS], user)
        try:
            name = demand_name(demand.app, demand.resources)
            answer = await node.rpc.call(peer, placement.RESERVE, reserve, name, RESERVE_TIMEOUT_S)
            if answer.reservation is None:
                self.remember(line, spot, answer.refusal or Refusal("it gave no reason"))
                return None
            runner, reservation = open_reservation(node, answer.reservation, demand)
            if not hops and runner != peer:
                raise LidcError("it forwarded a request that had no hops left")
        except LidcError as error:
            pause_s = AFTER_FAILURE_S if isinstance(error, Unreachable) else ASK_AGAIN_S / 4
            self.remember(line, spot, Refusal(str(error)[:1000]), pause_s)
            return None
        if answer.calls_back:
            self.remember(line, spot, _IN_TURN)
        return runner, reservation

    def release(self, runner: Principal, reservation: Reservation) -> None:
        async def tell() -> None:
            with suppress(LidcError):  # It expires by itself.
                await self._node.rpc.call(runner, placement.RELEASE, reservation)

        self._tasks.start(tell())
