"""The change feed, by which a client waits for news of many jobs in one held call.

The client adds questions to a feed, such as "has this job ended?". The home answers each question once, when it has
news, and then forgets it. So a call carries only what is new, however many questions are open.
"""

from typing import Annotated, Literal

from msgspec import Meta

from lidc_agent.net.name import Name, generic
from lidc_agent.protocol.calls import LARGE_BYTES, Call, Nonce
from lidc_agent.protocol.codec import Count, Model
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.jobs import LogFile, Status, Watch
from lidc_agent.protocol.request import JobId

# The longest that a feed's call, or a wait for a log, is held. A forwarder keeps an Interest for 30 s.
LONG_HOLD_S = 20.0
MAX_QUESTIONS_AT_ONCE = 500
# The content of the answer to a ping, if the home has that feed.
ALIVE = b"\x01"


class Question(Model, frozen=True):
    """Asks for news of a job or a batch."""

    job: JobId
    # "end": it is final. "change": its state or reason differs from `seen`. "log": its log goes on past `offset` of
    # `attempt`, or has ended. "samples": a sample has changed since `turn`.
    awaits: Literal["end", "change", "log", "samples"]
    seen: Watch = Watch()
    attempt: Count = 0
    offset: Count = 0
    turn: Count = 0
    # For "log": `offset` is the sum of the sizes of these.
    files: Annotated[tuple[LogFile, ...], Meta(max_length=3)] = ("log",)


class Follow(Model, frozen=True):
    """Changes a feed's questions, and waits for an answer to any. A later call on the feed ends the wait."""

    feed: Nonce
    # By a number that the client chooses.
    add: Annotated[dict[Count, Question], Meta(max_length=MAX_QUESTIONS_AT_ONCE)] = {}
    drop: Annotated[tuple[Count, ...], Meta(max_length=MAX_QUESTIONS_AT_ONCE)] = ()
    # The home has answered on this feed before. If it no longer has the feed, it refuses.
    resumes: bool = False


class News(Model, frozen=True):
    """The answers by their questions' numbers. Nil means "ask with the usual call", as for every log and sample."""

    answers: dict[Count, Status | None] = {}


def ping_prefix(home: Principal) -> Name:
    """An unsigned Interest for this, followed by a feed's id in hex, asks whether the home still has that feed."""
    return home.prefix + generic("call", "feed-ping")


FOLLOW = Call("follow", "own user", Follow, News, 4 * 2**20, LARGE_BYTES)
