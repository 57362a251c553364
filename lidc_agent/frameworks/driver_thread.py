"""What Framework and Pool share: their options, and a driver on a thread of its own."""

import concurrent.futures.thread  # noqa: F401  (so that its exit hook comes after ours)
import os
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import TypedDict

import cloudpickle

from lidc_agent.client.jobs.request import Attrs, build_request
from lidc_agent.client.jobs.submission import check_limits
from lidc_agent.client.loop_thread import LoopThread
from lidc_agent.client.session import Session
from lidc_agent.errors import LidcError
from lidc_agent.executor.frames import MAX_FRAME_BYTES
from lidc_agent.folder.layout import Folder
from lidc_agent.frameworks.driver import Driver
from lidc_agent.frameworks.events import Offer, Update
from lidc_agent.frameworks.slot import SlotOptions
from lidc_agent.units import parse_duration


class Options(TypedDict, total=False):
    """The first seven are for each executor's job, as in `Client.submit`."""

    cpu: int
    mem: str
    gpu: int
    time: str
    require: str
    rank: str
    attrs: Attrs
    app: str
    # The orgs whose results are unpickled.
    trust: Iterable[str]
    # How long an executor with no task is kept.
    idle: str
    dir: str | os.PathLike[str]


def pickled(value: object) -> bytes:
    if len(body := bytes(cloudpickle.dumps(value))) > MAX_FRAME_BYTES:
        raise LidcError(f"a task takes over {MAX_FRAME_BYTES // 2**20} MiB, which is the limit")
    return body


def at_exit(close: Callable[[], object]) -> None:
    """Register the way the standard executors do. `atexit` is too late: by then no thread can be started."""
    method = weakref.WeakMethod(close)
    threading._register_atexit(lambda: (method() or bool)())  # type: ignore[attr-defined]


class DriverThread:
    """Runs a driver and its session on a background thread."""

    def __init__(
        self,
        executor: object,
        options: Options,
        tells_starts: bool,
        on_offer: Callable[[Offer], None],
        on_update: Callable[[Update], None],
        on_error: Callable[[LidcError], None],
    ) -> None:
        if unknown := options.keys() - Options.__annotations__.keys():
            raise TypeError(f"there is no option {min(unknown)!r}")
        size = {key: options.get(key) for key in ("cpu", "mem", "gpu", "time")}
        request = build_request(
            options.get("app", "python"),
            None,
            size,
            options.get("require"),
            options.get("rank"),
            options.get("attrs"),
        )
        check_limits(request)
        trust = options.get("trust", ())
        orgs = frozenset(map(str.lower, [trust] if isinstance(trust, str) else trust))
        terms = SlotOptions(
            pickled(executor),
            orgs,
            parse_duration(str(options.get("idle", "30s"))),
            tells_starts,
            on_offer,
            on_update,
        )

        async def begin() -> None:
            self._session = Session.of(Folder(options.get("dir")))
            self.driver = Driver(self._session, request, terms, on_error)

        self.looping = LoopThread()
        try:
            self.looping.run(begin())
        except BaseException:
            self.looping.close()
            raise

    def close(self) -> None:
        async def end() -> None:
            await self.driver.close()
            await self._session.close()

        if not self.looping.closed:
            self.looping.run(end())
            self.looping.close()
