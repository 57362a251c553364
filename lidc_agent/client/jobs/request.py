"""Builds a request from the arguments of the Python API or the options of the command line."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from msgspec.structs import replace

from lidc_agent.client.dataset import Dataset
from lidc_agent.client.jobs.job import Job
from lidc_agent.errors import UsageError
from lidc_agent.protocol.lake import Selection
from lidc_agent.protocol.request import (
    COMPUTE_URI,
    MAX_ALTERNATIVES,
    Alternative,
    Request,
    app_request,
    check_max_memory,
    parse_uri,
    with_name,
    with_params,
    with_setting,
)
from lidc_agent.protocol.sets import MAX_SET, START_WITHIN_S, Gang, SetQuery
from lidc_agent.units import parse_duration, parse_ms

Value = str | int | float | bool | os.PathLike[str] | Job | Dataset
Params = Mapping[str, Value | Iterable[Value]]
Sizes = Iterable[Mapping[str, str | int]]
Labels = Mapping[str, str | int | float | bool]
Attrs = Mapping[str, str | int | float | bool]


def build_request(
    app: str,
    params: Params | None,
    settings: Mapping[str, object],
    require: str | None,
    rank: str | None,
    attrs: Attrs | None,
    alternatives: Sizes = (),
    cache: bool = True,
    retry_failed: bool = False,
    job_name: str | None = None,
    labels: Labels | None = None,
) -> Request:
    """`app` is `BLAST`, `BLAST@2.12` or a compute name; `settings` has cpu, mem and the like, or None."""
    name = app.removeprefix("ndn:")
    if name.startswith("/") and not name.startswith(COMPUTE_URI):
        raise UsageError(
            f"a request's name begins with {COMPUTE_URI}, as in {COMPUTE_URI}mem=4&cpu=2&app=BLAST"
        )
    request = parse_uri(name) if name.startswith("/") else app_request(app)
    for key, value in settings.items():
        if value is not None:
            request = with_setting(request, key, str(value))
    check_memory_range(request)
    request = with_name(request, job_name or "", label_texts(labels))
    if retry_failed and request.retries == 0:
        raise UsageError("--retry-failed uses the job's retries, and it has none; give --retries 1 or more")
    pairs = (
        (key, as_text(value))
        for key, given in (params or {}).items()
        for value in (given if isinstance(given, Iterable) and not isinstance(given, str) else [given])
    )
    others = tuple(map(_alternative, alternatives))
    if len(others) > MAX_ALTERNATIVES:
        raise UsageError(f"a job may have {MAX_ALTERNATIVES} sizes besides its first")
    request = replace(request, alternatives=others, no_cache=not cache, retry_failed=retry_failed)
    return replace(
        with_params(request, pairs), require=require or "", rank=rank or "", attrs=dict(attrs or {})
    )


def label_texts(labels: Labels | None) -> dict[str, str]:
    return {key: as_text(value) for key, value in (labels or {}).items()}


def check_memory_range(request: Request) -> None:
    check_max_memory(request)
    if request.max_memory_mib and request.max_memory_mib < (request.memory_mib or 0):
        raise UsageError("--max-mem is less than --mem; it is the most that the job's memory may grow to")


def _alternative(settings: Mapping[str, str | int]) -> Alternative:
    sized = Request("")
    for key, value in settings.items():
        if key.lower() not in ("cpu", "mem", "disk", "gpu", "time"):
            raise UsageError(f"another size is made of cpu, mem, disk, gpu and time, and not of {key[:40]!r}")
        sized = with_setting(sized, key.lower(), str(value))
    return Alternative(sized.cpu, sized.memory_mib, sized.disk_mib, sized.gpu, sized.runtime_s)


def as_text(value: Value) -> str:
    if isinstance(value, Job):
        return value.output()
    if isinstance(value, Dataset):
        return value.name
    if isinstance(value, os.PathLike):
        return str(Path(os.path.expanduser(value)).absolute())  # So that it is never taken for a lake name.
    return str(value).lower() if isinstance(value, bool) else str(value)


def build_selection(exclude: str | Iterable[str], include: str | Iterable[str]) -> Selection:
    return Selection(*((globs,) if isinstance(globs, str) else tuple(globs) for globs in (exclude, include)))


def build_query(
    count: int | str | None, such_that: str | None, rank: str | None, within: str | None, apart: str | None
) -> SetQuery:
    """`count` is 3, or a range such as "2..5"."""
    found = re.fullmatch(r"\s*([0-9]{1,6})\s*(?:(?:\.\.|-)\s*([0-9]{1,6})\s*)?", str(count))
    least = int(found[1]) if found else 0
    most = int(found[2] or least) if found else 0
    if not 1 <= least <= most:
        raise UsageError(f"the count {str(count)[:40]!r} is not a number of clusters, such as 3 or 2..5")
    if most > MAX_SET:
        raise UsageError(f"a set has at most {MAX_SET} clusters")
    if within is not None and apart is not None:
        raise UsageError("a set's clusters are either within a time or apart by one; give one of the two")
    from lidc_agent.sets.formulas import read_conditions, read_rank  # Slow to import, and seldom needed.

    read_conditions(such_that or "")
    read_rank(rank or "")
    within_ms, apart_ms = (
        None if text is None else parse_ms(text, what)
        for what, text in (("within", within), ("apart", apart))
    )
    return SetQuery(least, most, such_that or "", rank or "", within_ms, apart_ms)


def as_gang(
    request: Request,
    count: int | str | None,
    such_that: str | None,
    within: str | None,
    apart: str | None,
    start_within: str | None,
) -> Request:
    """Make the request a gang if `count` is given. Its rank then orders sets of clusters, not single ones."""
    if count is None:
        if any(option is not None for option in (such_that, within, apart, start_within)):
            raise UsageError("the options of a gang need its count of clusters too")
        return request
    query = build_query(count, such_that, request.rank, within, apart)
    return replace(
        request, rank="", gang=Gang(query, parse_duration(start_within) if start_within else START_WITHIN_S)
    )
