"""Queries for a set of clusters, and the gangs that run on one."""

from hashlib import sha256
from typing import Annotated

from msgspec import Meta

from lidc_agent.protocol.codec import Count, Model, Text

MAX_SET, MAX_PARTS = 256, 64
START_WITHIN_S = 600

_Cluster = Annotated[str, Meta(pattern=r"\A[A-Za-z0-9._-]{1,64}/[A-Za-z0-9._-]{1,64}\Z")]
_Milliseconds = Annotated[float, Meta(gt=0, le=1e12)]


class SetQuery(Model, frozen=True):
    least: Annotated[int, Meta(ge=1, le=MAX_SET)]
    most: Annotated[int, Meta(ge=1, le=MAX_SET)]
    such_that: Text = ""
    rank: Text = ""
    within_ms: _Milliseconds | None = None
    apart_ms: _Milliseconds | None = None

    @property
    def is_spatial(self) -> bool:
        return self.within_ms is not None or self.apart_ms is not None


class Gang(Model, frozen=True):
    """A job that runs a part on each cluster of a set."""

    query: SetQuery
    start_within_s: Annotated[int, Meta(ge=1, le=2**32)] = START_WITHIN_S


class Part(Model, frozen=True):
    """One cluster's share of a gang."""

    gang: Annotated[str, Meta(pattern=r"\A[a-z2-7-]{23}\Z")]
    # A gang that is tried again has new parts.
    round: Count
    index: Count
    # The clusters of all the parts, in order.
    clusters: Annotated[tuple[_Cluster, ...], Meta(max_length=MAX_PARTS)]

    @property
    def request_id(self) -> bytes:
        """The part's job id is made from this, in place of the id of the user's request."""
        return sha256(f"{self.gang}/{self.round}/{self.index}".encode()).digest()

    @property
    def variables(self) -> dict[str, str]:
        return {
            "LIDC_GANG": f"{self.gang}-{self.round}",
            "LIDC_PART": str(self.index),
            "LIDC_PARTS": str(len(self.clusters)),
            "LIDC_SIBLINGS": ",".join(self.clusters),
        }
