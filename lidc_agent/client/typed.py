"""A request from the words and options that a user gives, in Python or on the command line."""

import os
from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from lidc_agent.errors import UsageError
from lidc_agent.protocol.request import (
    COMPUTE_URI,
    MAX_ALTERNATIVES,
    Alternative,
    Request,
    app_request,
    parse_uri,
    with_params,
    with_setting,
)

Value = str | int | float | bool | os.PathLike[str]
Params = Mapping[str, Value | Iterable[Value]]
Sizes = Iterable[Mapping[str, str | int]]
Attrs = Mapping[str, str | int | float | bool]


def typed_request(
    app: str,
    params: Params | None,
    settings: Mapping[str, object],
    require: str | None,
    rank: str | None,
    attrs: Attrs | None,
    alternatives: Sizes = (),
    cache: bool = True,
    retry_failed: bool = False,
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
    pairs = (
        (key, _text(value))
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


def _alternative(settings: Mapping[str, str | int]) -> Alternative:
    sized = Request("")
    for key, value in settings.items():
        if key.lower() not in ("cpu", "mem", "disk", "gpu", "time"):
            raise UsageError(f"another size is made of cpu, mem, disk, gpu and time, and not of {key[:40]!r}")
        sized = with_setting(sized, key.lower(), str(value))
    return Alternative(sized.cpu, sized.memory_mib, sized.disk_mib, sized.gpu, sized.runtime_s)


def _text(value: Value) -> str:
    if isinstance(value, os.PathLike):
        return os.path.abspath(os.path.expanduser(value))  # So that it is never taken for a lake name.
    return str(value).lower() if isinstance(value, bool) else str(value)
