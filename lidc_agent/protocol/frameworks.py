"""Calls from a framework: getting and answering offers of slots, and connecting to an executor."""

from lidc_agent.protocol.calls import MEDIUM_BYTES, Call, Nonce, Ticket
from lidc_agent.protocol.codec import Model
from lidc_agent.protocol.identity import Chain
from lidc_agent.protocol.jobs import OfJob, Seen, Status
from lidc_agent.protocol.request import JobId

# An offer must be answered while its reservation lasts.
OFFER_S = 4.0
# A framework that has not been heard of for this long has vanished.
VANISHED_S = 30.0


class Offered(Model, frozen=True):
    """The status of an executor's job, with the slot that is offered to it now."""

    status: Status
    slot: Seen | None = None
    reservation: bytes = b""
    # The certificates of the cluster that makes the offer.
    certs: Chain = ()


class Answer(Model, frozen=True):
    job: JobId
    reservation: Nonce
    accepted: bool


class Answered(Model, frozen=True):
    # False for a rejection, and for an offer that had expired.
    granted: bool = False


# To the home. The first is held a moment for an offer to come.
NEXT_OFFER = Call("next-offer", "own user", OfJob, Offered, reply_bytes=MEDIUM_BYTES)
ANSWER = Call("answer", "own user", Answer, Answered)
# To the runner: the key of the pipe to the job's executor.
ATTACH = Call("attach", "user", OfJob, Ticket)
