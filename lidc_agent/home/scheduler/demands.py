"""A line's signed demand, and the check of what comes back for it."""

from lidc_agent.errors import LidcError
from lidc_agent.home.scheduler.queue import Queue
from lidc_agent.net.name import generic
from lidc_agent.overlay.node import Node
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.placement import Demand, Reservation
from lidc_agent.trust import signed
from lidc_agent.trust.replay import WINDOW_S


def sign_demand(node: Node, line: Queue, option: int, limit_s: int | None = None) -> tuple[Demand, bytes]:
    """`limit_s` is the cluster's, for a job that has none of its own."""
    size, request = line.sizes[option], line.ads[0].request
    demand = Demand(
        node.host.secret(16),
        int(node.host.now()) + WINDOW_S,
        request.app,
        request.version,
        size.resources,
        size.runtime_s or limit_s,
        at_once=line.queued_at is not None,
        framework=request.framework,
        needs=request.features,
    )
    return demand, signed.sign(node.credential, demand, generic(demand.nonce.hex()), with_certs=False)


def open_reservation(node: Node, wire: bytes, demand: Demand) -> tuple[Principal, Reservation]:
    signer, reservation = signed.verify(wire, Reservation, node.view.keyring, node.host.now())
    if reservation.nonce != demand.nonce:
        raise LidcError("it answered with a reservation for another request")
    return signer.principal, reservation
