"""The options of a job in the Python API."""

from collections.abc import Iterable
from typing import TypedDict

from lidc_agent.client.jobs.request import Attrs, Params, Sizes, as_gang, build_request, build_selection
from lidc_agent.errors import suggestion
from lidc_agent.protocol.lake import Selection
from lidc_agent.protocol.request import Request

_SETTINGS = ("cpu", "mem", "disk", "gpu", "time", "nodes", "retries", "lease")


class JobOptions(TypedDict, total=False):
    """Each is the option of `lidc submit` that has that name."""

    cpu: int | None
    mem: str | None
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


def request_of(app: str, params: Params | None, options: JobOptions) -> tuple[Request, Selection]:
    for name in options.keys() - JobOptions.__annotations__.keys():
        raise TypeError(f"a job has no option {name!r}.{suggestion(name, JobOptions.__annotations__)}")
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
