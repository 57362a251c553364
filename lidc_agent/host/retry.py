"""The one way to try something again: pauses that double, with jitter.

async for attempt in retrying(host.random, Unreachable):
    with attempt:
        answer = await ask()
"""

import asyncio
from collections.abc import Awaitable, Callable
from random import Random
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tenacity import AsyncRetrying

FIRST_PAUSE_S, LONGEST_PAUSE_S = 0.1, 15.0


def retrying(
    random: Random,
    errors: type[Exception] | tuple[type[Exception], ...],
    *,
    first_pause_s: float = FIRST_PAUSE_S,
    longest_pause_s: float = LONGEST_PAUSE_S,
    give_up: Callable[[], bool] = lambda: False,
    sleep: Callable[[float], Awaitable[None]] = asyncio.sleep,
) -> "AsyncRetrying":
    """Try again after one of `errors`. Once `give_up()` is true, the error is raised instead.

    Each pause is cut by up to half at random, so that agents which failed together do not return together. `random`
    is the host's, so that a simulation repeats from its seed.
    """
    import tenacity  # Too slow to import for a command that never retries.

    doubling = tenacity.wait_exponential(multiplier=first_pause_s, max=longest_pause_s)
    return tenacity.AsyncRetrying(
        retry=tenacity.retry_if_exception_type(errors),
        wait=lambda state: doubling(state) * random.uniform(0.5, 1),
        stop=lambda state: give_up(),
        sleep=sleep,
        reraise=True,
    )
