"""A program that schedules its own tasks."""

import queue
from collections.abc import Callable, Iterable
from typing import Any, Self, Unpack

from lidc_agent.errors import LidcError
from lidc_agent.frameworks.driver_thread import DriverThread, Options, at_exit, pickled
from lidc_agent.frameworks.events import Offer, Update


class Framework:
    """Is offered up to `slots` slots. In each that it accepts, a copy of `executor` is called with one task at a time.

    The copy lives as long as the slot, so it can keep data in memory. Iterating gives each Offer and Update in turn.
    """

    def __init__(self, executor: Callable[[Any], object], slots: int = 1, **options: Unpack[Options]) -> None:
        if slots < 1:
            raise ValueError("slots must be at least 1")
        self._events: queue.SimpleQueue[Offer | Update | LidcError] = queue.SimpleQueue()
        self._slots, put = slots, self._events.put
        self._running = DriverThread(executor, options, True, put, put, put)
        self._soon, self._driver = self._running.looping.soon, self._running.driver
        self._soon(self._driver.want, slots)
        at_exit(self._running.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Offer | Update:
        return self.next()

    def next(self, timeout: float | None = None) -> Offer | Update:
        """Raises TimeoutError, or LidcError if there is no executor and no cluster will run one."""
        self._soon(self._driver.want, self._slots)
        try:
            event = self._events.get(timeout=timeout)
        except queue.Empty:
            raise TimeoutError from None
        if isinstance(event, LidcError):
            raise event
        return event

    def accept(self, offer: Offer, tasks: Iterable[object] = ()) -> None:
        """The tasks run in order, and then the slot is offered again. If the offer has expired, they are lost."""
        self._soon(self._driver.accept, offer, [(task, pickled(task)) for task in tasks])

    def reject(self, offer: Offer) -> None:
        """A warm offer's executor ends, with what it had in memory."""
        self._soon(self._driver.reject, offer)

    def kill(self, task: object) -> None:
        """`task` is the very object that was given to `accept`."""
        self._soon(self._driver.kill, task)

    def close(self) -> None:
        """Ends all executors, and the tasks that they have."""
        self._running.close()
