"""Repeats a call while the agent cannot be reached."""

import asyncio
from collections.abc import Awaitable, Callable
from random import Random
from typing import TypeVar

from lidc_agent.errors import Unreachable
from lidc_agent.host.retry import retrying

T = TypeVar("T")


async def retry_unreachable(
    ask: Callable[[], Awaitable[T]],
    should_retry: Callable[[Unreachable], bool],
    pause_s: float,
    random: Random,
) -> T:
    """The first try is made without tenacity, so that a command which never retries does not import it."""
    given_up = False

    async def attempt() -> T:
        nonlocal given_up
        try:
            return await ask()
        except Unreachable as error:
            given_up = not should_retry(error)
            raise

    try:
        return await attempt()
    except Unreachable:
        if given_up:
            raise
    await asyncio.sleep(pause_s)
    retry = retrying(
        random, Unreachable, first_pause_s=pause_s, longest_pause_s=pause_s, give_up=lambda: given_up
    )
    return await retry(attempt)
