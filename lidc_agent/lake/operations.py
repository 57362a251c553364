"""Runs a user's put or pin in the background, since it can outlast a call. The client polls with `await-put`."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

from lidc_agent.errors import LidcError, Unreachable
from lidc_agent.host.tasks import Tasks
from lidc_agent.lake.transfer import Meter
from lidc_agent.overlay.rpc import Rpc
from lidc_agent.protocol import lake
from lidc_agent.protocol.calls import HOLD_S, Call
from lidc_agent.protocol.data import Manifest
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.lake import Pin, Put, PutId, Stored
from lidc_agent.rpc.callee import Asked

R = TypeVar("R", bound=Put | Pin)

MAX_AT_ONCE_PER_USER = 64
# How long an outcome is kept for its user to ask for.
OUTCOME_S = 30.0


class Operation(Meter):
    total_bytes = 0
    outcome: Manifest | LidcError | None = None


class Operations:
    def __init__(self, rpc: Rpc) -> None:
        self._rpc = rpc
        self._tasks = Tasks()
        self._under_way: Counter[Principal] = Counter()
        self._operations: dict[tuple[Principal, bytes], Operation] = {}
        rpc.serve(lake.AWAIT_PUT, self._await)

    async def close(self) -> None:
        await self._tasks.close()

    def serve(
        self, call: Call[R, Stored], handler: Callable[[Asked[R], Operation], Awaitable[Manifest]]
    ) -> None:
        self._rpc.serve(call, lambda asked: self._begin(asked.by, asked.body.id, partial(handler, asked)))

    async def _begin(
        self, user: Principal, operation_id: bytes, do: Callable[[Operation], Awaitable[Manifest]]
    ) -> Stored:
        async def run(operation: Operation) -> None:
            try:
                operation.outcome = await do(operation)
            except LidcError as error:
                operation.outcome = error.with_traceback(None)
            finally:
                self._under_way[user] -= 1
                asyncio.get_running_loop().call_later(OUTCOME_S, self._operations.pop, key)

        if (key := (user, operation_id)) not in self._operations:
            if self._under_way[user] >= MAX_AT_ONCE_PER_USER:
                raise Unreachable(f"{user} already has {MAX_AT_ONCE_PER_USER} uploads under way")
            self._under_way[user] += 1
            self._operations[key] = Operation()
            self._tasks.start(run(self._operations[key]), key)
        return await self._outcome(key)

    async def _await(self, asked: Asked[PutId]) -> Stored:
        return await self._outcome((asked.by, asked.body.id))

    async def _outcome(self, key: tuple[Principal, bytes]) -> Stored:
        await self._tasks.join(key, HOLD_S / 2)
        if (operation := self._operations.get(key)) is None:
            raise Unreachable("the upload was cut off by a restart of the agent")
        if isinstance(operation.outcome, LidcError):
            raise operation.outcome
        if operation.outcome is None and key not in self._tasks:
            raise LidcError(f"{self._rpc.me} had an internal error; see its log")
        return Stored(operation.outcome, operation.done_bytes, operation.total_bytes)
