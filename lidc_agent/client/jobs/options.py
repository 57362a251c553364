"""The options of a job in the Python API."""

from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import TypedDict

from lidc_agent.client.jobs.request import (
    Attrs,
    Labels,
    Params,
    Sizes,
    as_gang,
    build_request,
    build_selection,
)
from lidc_agent.errors import suggestion
from lidc_agent.protocol.lake import Selection
from lidc_agent.protocol.request import Request

_SETTINGS = ("cpu", "mem", "disk", "gpu", "time", "nodes", "retries", "lease", "max_mem")


class JobOptions(TypedDict, total=False):
    """Each is the option of `lidc submit` that has that name."""

    name: str | None
    labels: Labels | None
    cpu: int | None
    mem: str | None
    max_mem: str | None
    disk: str | None
    gpu: int | None
    time: str | None
    nodes: int | None
    retries: int | None
    require: str | None
    rank: str | None
    attrs: Attrs | None
    alternatives: Sizes
    cache: bool
    lease: str | None
    retry_failed: bool
    count: int | str | None
    such_that: str | None
    within: str | None
    apart: str | None
    start_within: str | None
    exclude: str | Iterable[str]
    include: str | Iterable[str]


class FilterOptions(TypedDict, total=False):
    """Each is the filter of `lidc jobs` that has that name. `since` may be in seconds since 1970."""

    state: str | Iterable[str] | None
    app: str | None
    name: str | None
    labels: Labels | None
    batch: str | None
    since: datetime | float | None


class RetryOptions(FilterOptions, total=False):
    """The filters and the new size of `lidc retry`."""

    cpu: int | None
    mem: str | None
    max_mem: str | None
    disk: str | None
    gpu: int | None
    time: str | None
    nodes: int | None


def check_options(options: Mapping[str, object], known: type, what: str) -> None:
    for name in options.keys() - known.__annotations__.keys():
        raise TypeError(f"{what} has no option {name!r}.{suggestion(name, known.__annotations__)}")


def request_of(app: str, params: Params | None, options: JobOptions) -> tuple[Request, Selection]:
    check_options(options, JobOptions, "a job")
    request = build_request(
        app,
        params,
        {name: options.get(name) for name in _SETTINGS},
        options.get("require"),
        options.get("rank"),
        options.get("attrs"),
        options.get("alternatives", ()),
        options.get("cache", True),
        options.get("retry_failed", False),
        options.get("name"),
        options.get("labels"),
    )
    request = as_gang(
        request,
        options.get("count"),
        options.get("such_that"),
        options.get("within"),
        options.get("apart"),
        options.get("start_within"),
    )
    return request, build_selection(options.get("exclude", ()), options.get("include", ()))
