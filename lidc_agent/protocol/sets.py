"""Queries for a set of clusters, and the gangs that run on one."""

from typing import Annotated

from msgspec import Meta

from lidc_agent.protocol.codec import Model, Text

MAX_SET, MAX_PARTS = 256, 64
START_WITHIN_S = 600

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
