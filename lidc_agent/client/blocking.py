"""The Python client for ordinary programs: AsyncClient on a thread of its own, so notebooks can use it too."""

import os
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from functools import wraps
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from lidc_agent.client.asynchronous import AsyncClient
from lidc_agent.client.jobs.job import Job
from lidc_agent.client.loop_thread import LoopThread
from lidc_agent.protocol.jobs import Stream

P = ParamSpec("P")
T = TypeVar("T")


def _blocking(
    method: Callable[Concatenate[AsyncClient, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate["Client", P], T]:
    @wraps(method)
    def call(self: "Client", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._run(method(self._client, *args, **kwargs))

    return call


class Client:
    """AsyncClient's methods, blocking. Threads may share one."""

    def __init__(self, dir: str | os.PathLike[str] | None = None) -> None:
        self._client = AsyncClient(dir)
        self._loop_thread = LoopThread()
        self._run = self._loop_thread.run

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        if not self._loop_thread.closed:
            self._run(self._client.close())
            self._loop_thread.close()

    submit = _blocking(AsyncClient.submit)
    exec = _blocking(AsyncClient.exec)
    status = _blocking(AsyncClient.status)
    wait = _blocking(AsyncClient.wait)
    cancel = _blocking(AsyncClient.cancel)
    fetch = _blocking(AsyncClient.fetch)
    find = _blocking(AsyncClient.find)

    def logs(
        self,
        job: Job | str,
        *,
        follow: bool = False,
        stream: Stream | None = None,
        attempt: int | None = None,
    ) -> Iterator[bytes]:
        """Yield what the program has printed so far or, with `follow`, until the job ends."""

        async def begin() -> AsyncIterator[bytes]:
            return self._client.logs(job, follow=follow, stream=stream, attempt=attempt)

        async def advance() -> bytes | None:
            return await anext(pages, None)

        pages = self._run(begin())
        while (page := self._run(advance())) is not None:
            yield page
