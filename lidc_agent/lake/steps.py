"""Runs long disk work in a thread, a slice at a time, so that it can show progress and be cancelled.

The work is a generator that yields the number of bytes it has just handled.
"""

import asyncio
from collections.abc import Callable, Generator
from contextlib import closing
from typing import TypeVar

from lidc_agent.host.tasks import finished

T = TypeVar("T")
Steps = Generator[int, None, T]
# Called with the bytes that have been added.
Progress = Callable[[int], None]

SLICE_BYTES, LEAST_STEP_BYTES = 32 * 2**20, 2**15


def unseen(size_bytes: int) -> None:
    pass


def at_once(steps: Steps[T]) -> T:
    while True:
        try:
            next(steps)
        except StopIteration as stop:
            result: T = stop.value
            return result


async def stepwise(steps: Steps[T], progress: Progress = unseen) -> T:
    results: list[T] = []

    def advance() -> int:
        done = effort = 0
        try:
            while effort < SLICE_BYTES:
                done += (size := next(steps))
                effort += max(size, LEAST_STEP_BYTES)
        except StopIteration as stop:
            results.append(stop.value)
        return done

    with closing(steps):
        while not results:
            progress(await finished(asyncio.get_running_loop().run_in_executor(None, advance)))
    return results[0]
