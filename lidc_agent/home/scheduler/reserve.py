"""Makes the scheduler's calls to other clusters: reserve, refer, prolong and release."""

from contextlib import suppress

from lidc_agent.errors import LidcError, Unreachable
from lidc_agent.home.scheduler import actions, events
from lidc_agent.home.scheduler.actions import ASK_AGAIN_S
from lidc_agent.home.scheduler.queue import Queue, Target
from lidc_agent.home.scheduler.terms import AFTER_FAILURE_S
from lidc_agent.host.clock import Host
from lidc_agent.matching.quotas import NO_QUOTA
from lidc_agent.net.name import generic
from lidc_agent.overlay.layout import tag
from lidc_agent.overlay.rpc import Rpc
from lidc_agent.protocol import placement
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.placement import Demand, Refusal, Reservation
from lidc_agent.protocol.request import demand_name, home_tag
from lidc_agent.trust import signed
from lidc_agent.trust.chain import Credential
from lidc_agent.trust.keyring import Keyring
from lidc_agent.trust.replay import WINDOW_S

TIMEOUT_S = 2.5


class Reserver:
    def __init__(self, rpc: Rpc, credential: Credential, keyring: Keyring, host: Host) -> None:
        self._rpc = rpc
        self._credential = credential
        self._keyring = keyring
        self._host = host

    async def reserve(self, action: actions.Reserve) -> events.Reply:
        queue, target = action.queue, action.target
        description, node = queue.matches.fits[target]
        demand, wire = self._sign_demand(queue, target.option, node.default_runtime_s, action.jobs)
        refusing = {home_tag(t.cluster): None for t in queue.refusals.targets() if t.option == target.option}
        request = placement.Reserve(
            wire,
            hops=placement.MAX_HOPS if action.forward else 0,
            asked=tuple(refusing)[: placement.MAX_ASKED - placement.MAX_HOPS],
            user=None if description.terms.user_quota == NO_QUOTA else queue.owner.name,
        )
        try:
            name = demand_name(demand.app, demand.resources)
            answer = await self._rpc.call(target.cluster, placement.RESERVE, request, name, TIMEOUT_S)
            if answer.reservation is None:
                return events.Refused(
                    queue, target, answer.refusal or Refusal("it gave no reason"), ASK_AGAIN_S
                )
            runner, reservation = self._open_reservation(answer.reservation, demand)
            if not action.forward and runner != target.cluster:
                raise LidcError("it forwarded a request that had no hops left")
        except LidcError as error:
            pause_s = AFTER_FAILURE_S if isinstance(error, Unreachable) else ASK_AGAIN_S / 4
            return events.Refused(queue, target, Refusal(str(error)[:1000]), pause_s)
        return events.Reserved(queue, target, runner, reservation.slots(), answer.refusal)

    async def refer(self, action: actions.Refer) -> events.Reply:
        queue, tags = action.queue, [tag(cluster.principal) for cluster in action.clusters]
        with suppress(LidcError):
            for start in range(0, len(tags), placement.MAX_AMONG):
                among = tuple(tags[start : start + placement.MAX_AMONG])
                for option in range(len(queue.sizes)):
                    demand, wire = self._sign_demand(queue, option)
                    request = placement.Refer(wire, among, onward=True)
                    answer = await self._rpc.call(
                        action.super_peer, placement.REFER, request, timeout_s=placement.REFER_S
                    )
                    if answer.reservation:
                        runner, reservation = self._open_reservation(answer.reservation, demand)
                        if tag(runner) in among:
                            return events.Reserved(queue, Target(runner, option), runner, reservation.slots())
        return events.NotReferred(queue)

    async def prolong(self, action: actions.Prolong) -> events.Reply:
        try:
            await self._rpc.call(action.runner, placement.PROLONG, action.slot, timeout_s=TIMEOUT_S)
        except LidcError:
            return events.Lapsed(action.queue, action.runner)
        return events.Reply(action.queue)

    async def release(self, action: actions.Release) -> None:
        with suppress(LidcError):  # A slot also expires by itself.
            slots = placement.Slots(tuple(action.slots[: placement.MAX_BATCH]))
            await self._rpc.call(action.runner, placement.RELEASE, slots)

    def _sign_demand(
        self, queue: Queue, option: int, default_runtime_s: int | None = None, jobs: int = 1
    ) -> tuple[Demand, bytes]:
        size, request = queue.sizes[option], queue.ads[0].request
        demand = Demand(
            self._host.secret(16),
            int(self._host.now()) + WINDOW_S,
            request.app,
            request.version,
            size.resources,
            size.runtime_s or default_runtime_s,
            at_once=queue.queued_at is not None,
            framework=request.framework,
            needs=request.features,
            jobs=jobs,
            nodes=size.nodes,
        )
        return demand, signed.sign(self._credential, demand, generic(demand.nonce.hex()), with_certs=False)

    def _open_reservation(self, wire: bytes, demand: Demand) -> tuple[Principal, Reservation]:
        signer, reservation = signed.verify(wire, Reservation, self._keyring, self._host.now())
        if reservation.demand != demand.nonce:
            raise LidcError("it answered with a reservation for another request")
        return signer.principal, reservation
