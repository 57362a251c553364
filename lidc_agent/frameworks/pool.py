"""A `concurrent.futures.Executor` on warm executors, which is itself a framework."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor, Future
from dataclasses import dataclass, field
from typing import Any, ParamSpec, TypeVar, Unpack

from lidc_agent.errors import LidcError
from lidc_agent.frameworks.driver_thread import DriverThread, Options, at_exit, pickled
from lidc_agent.frameworks.events import Offer, Update
from lidc_agent.host.clock import monotonic

P = ParamSpec("P")
T = TypeVar("T")

RERUNS = 3
# Short tasks go to an executor together, about this much work at a time.
BATCH_S, MAX_BATCH = 0.02, 512


@dataclass(eq=False)
class _Task:
    body: bytes
    future: Future[Any] = field(default_factory=Future)
    losses: int = 0


class Pool(Executor):
    """Has an executor for each task that waits or runs, up to `max_workers`, and gives idle ones back."""

    def __init__(self, max_workers: int = 8, **options: Unpack[Options]) -> None:
        if max_workers < 1:
            raise ValueError("max_workers must be at least 1")
        # Dask reads this name, as it does of the standard executors.
        self._max_workers = max_workers
        # Any thread may append to this. All other state belongs to the driver's thread.
        self._queue: deque[_Task] = deque()
        self._offers: list[Offer] = []
        # By executor: when it was sent a batch, and how many tasks that had.
        self._batches: dict[str, tuple[float, int]] = {}
        self._batch = 1
        self._state = threading.Condition()
        self._unfinished, self._shut, self._woken = 0, False, False
        # A lambda is pickled whole, so the executor needs nothing of ours.
        self._running = DriverThread(
            lambda call: call[0](*call[1], **call[2]),
            options,
            False,
            self._offered,
            self._updated,
            self._failed,
        )
        self._driver = self._running.driver
        self._closer = threading.Thread(target=self._close_when_done, name="lidc-pool", daemon=True)
        self._closer.start()
        at_exit(self.shutdown)

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        task = _Task(pickled((fn, args, kwargs)))
        with self._state:
            if self._shut:
                raise RuntimeError("cannot schedule new futures after shutdown")
            self._unfinished += 1
            self._queue.append(task)
            woken, self._woken = self._woken, True
        task.future.add_done_callback(self._done)
        if not woken:
            self._running.looping.soon(self._wake)
        return task.future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        with self._state:
            self._shut = True
            self._state.notify_all()
        for task in self._queue.copy() if cancel_futures else ():
            task.future.cancel()
        if wait:
            self._closer.join()

    def _close_when_done(self) -> None:
        with self._state:
            self._state.wait_for(lambda: self._shut and not self._unfinished)
        self._running.close()

    def _done(self, future: Future[Any]) -> None:
        with self._state:
            self._unfinished -= 1
            if self._shut and not self._unfinished:
                self._state.notify_all()

    def _wake(self) -> None:
        self._woken = False
        self._hand_out()

    def _hand_out(self) -> None:
        while self._queue and self._offers:
            # Take the executor that came free last, so that the others stay idle and are given back.
            if self._driver.is_open(offer := self._offers.pop()):
                size = min(self._batch, -(-len(self._queue) // self._max_workers))
                if tasks := self._take(size):
                    self._batches[offer.executor] = monotonic(), len(tasks)
                    self._driver.accept(offer, [(task, task.body) for task in tasks])
                else:
                    self._offers.append(offer)
        busy = sum(bool(slot.tasks) for slot in self._driver.slots.values())
        self._driver.want(min(self._max_workers, busy + len(self._queue)))

    def _take(self, most: int) -> list[_Task]:
        """Take the next batch of tasks. A task that was lost before goes alone, in case it is what kills executors."""
        tasks: list[_Task] = []
        while (
            self._queue and len(tasks) < most and not (tasks and (tasks[0].losses or self._queue[0].losses))
        ):
            task = self._queue.popleft()
            if task.future.running() or task.future.set_running_or_notify_cancel():
                tasks.append(task)
        return tasks

    def _offered(self, offer: Offer) -> None:
        if not offer.warm:  # Its executor may take minutes to start, so no task is tied to it.
            self._driver.accept(offer, ())
            return
        if batch := self._batches.pop(offer.executor, None):
            took_s = max(monotonic() - batch[0], 1e-6)
            self._batch = max(1, min(int(batch[1] * BATCH_S / took_s), 4 * self._batch, MAX_BATCH))
        self._offers = [*filter(self._driver.is_open, self._offers), offer]
        self._hand_out()

    def _updated(self, update: Update) -> None:
        task: _Task = update.task
        if update.state == "finished":
            task.future.set_result(update.result)
        elif update.state != "lost":
            task.future.set_exception(update.error or LidcError("the task was killed"))
        else:
            # The first of a batch was the one that was running.
            task.losses += self._batches.pop(update.executor, None) is not None
            if task.losses > RERUNS:
                task.future.set_exception(update.error)
            else:
                self._queue.appendleft(task)
                self._running.looping.soon(self._hand_out)

    def _failed(self, error: LidcError) -> None:
        while self._queue:
            for task in self._take(1):
                task.future.set_exception(error)
