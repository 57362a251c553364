"""Gets offers for a framework. While it wants more slots, one executor job is kept waiting at its home."""

import asyncio
import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from lidc_agent.client.jobs import queries, submission, uploads
from lidc_agent.client.session import Session
from lidc_agent.errors import LidcError
from lidc_agent.frameworks.bundle import write_bundle
from lidc_agent.frameworks.events import Offer, Update
from lidc_agent.frameworks.results import printable
from lidc_agent.frameworks.slot import Packed, Slot, SlotOptions
from lidc_agent.host.clock import monotonic
from lidc_agent.host.tasks import Changes, Tasks
from lidc_agent.matching.explaining import sentence
from lidc_agent.protocol.frameworks import ANSWER, NEXT_OFFER, OFFER_S, Answer, Offered
from lidc_agent.protocol.jobs import OfJob, Status
from lidc_agent.protocol.request import Request

# A cluster is avoided after this many executors in a row have failed to start there.
FALSE_STARTS = 2
# Once an executor has worked, how long to keep trying while no cluster would take another.
PATIENCE_S = 60.0
CHECK_EVERY_S = 20.0


class Driver:
    """Submits executor jobs, turns their reservations into offers, and keeps the running slots."""

    def __init__(
        self, session: Session, request: Request, terms: SlotOptions, on_error: Callable[[LidcError], None]
    ) -> None:
        """`on_error` is called when there is no executor and none can be had. The driver then stops until the next
        `want`.
        """
        self.slots: dict[str, Slot] = {}
        self._session, self._slot_options, self._on_error = session, terms, on_error
        self._request = replace(request, framework=session.host.secret(8).hex(), retries=0)
        self._tasks = Tasks()
        self._changes = Changes()
        self._wanted, self._has_worked = 0, False
        self._offered: Slot | None = None
        self._accepted = False
        self._false_starts: Counter[str] = Counter()
        self._unfit: dict[str, str] = {}

    def want(self, slots: int) -> None:
        """Set the most executors to have at once."""
        self._wanted = slots
        if slots > len(self.slots):
            self._changes.notify()
            if "seek" not in self._tasks:
                self._tasks.start(self._seek(), "seek")

    def is_open(self, offer: Offer) -> bool:
        return self._slot_of(offer) is not None

    def accept(self, offer: Offer, tasks: Sequence[Packed]) -> None:
        if slot := self._slot_of(offer):
            self._accepted |= slot is self._offered
            slot.start(tasks)
            self._changes.notify()
        for task, _ in () if slot else tasks:
            error = LidcError("the offer had expired, or had been answered")
            self._slot_options.on_update(
                Update(task=task, state="lost", executor=offer.executor, error=error)
            )

    def reject(self, offer: Offer) -> None:
        if slot := self._slot_of(offer):
            slot.give_back()
            self._changes.notify()

    def kill(self, task: object) -> None:
        for slot in filter(None, (self._offered, *self.slots.values())):
            slot.kill(task)

    async def close(self) -> None:
        self._wanted = 0
        self._tasks.cancel("seek")
        for slot in self.slots.values():
            slot.give_back("its framework has ended")
        for key in ("seek", *self.slots):
            await self._tasks.join(key)
        await self._tasks.close()

    def _slot_of(self, offer: Offer) -> Slot | None:
        slot = self.slots.get(offer.executor) or self._offered
        return slot if slot and slot.offer is offer else None

    async def _seek(self) -> None:
        try:
            while self._wanted > len(self.slots):
                submitted = self._session.retrying(self._submit) if self._has_worked else self._submit()
                await self._await_offers((await submitted).id)
        except Exception as error:  # Report any error, or the framework's futures would wait for ever.
            if not self.slots:
                self._wanted = 0
                self._on_error(
                    error if isinstance(error, LidcError) else LidcError(f"no executor: {error!r}")
                )

    async def _submit(self) -> Status:
        """Raises with each cluster's reason if none would take it."""
        session = self._session
        began = monotonic()
        if not self._request.params:
            with tempfile.TemporaryDirectory() as folder:
                program = await uploads.upload(session, await asyncio.to_thread(write_bundle, Path(folder)))
            self._request = replace(self._request, params={"program": (str(program),)})
        while refusal := await self._refusal():
            if not self._has_worked or monotonic() - began > PATIENCE_S:
                self._unfit.clear()
                raise LidcError(refusal)
            await asyncio.sleep(2)
        sending = asyncio.create_task(submission.send(session, self._narrowed()))
        try:
            return await asyncio.shield(sending)
        except asyncio.CancelledError:  # The home may have taken it all the same.
            with suppress(LidcError):
                await queries.cancel(session, (await sending).id)
            raise

    def _narrowed(self) -> Request:
        rules = [f"({self._request.require})"] if self._request.require else []
        return replace(
            self._request, require=" && ".join(rules + [f'TARGET.Cluster != "{c}"' for c in self._unfit])
        )

    async def _refusal(self) -> str | None:
        """Return the clusters' reasons if there is no executor and no cluster would run one."""
        if self.slots:
            return None
        verdicts = (await submission.dry_run(self._session, self._narrowed())).clusters
        causes = "; ".join(f"{v.cluster}: {self._unfit.get(v.cluster) or sentence(v)}" for v in verdicts[:5])
        return (
            printable(f"no cluster will run an executor. {causes}") if all(v.side for v in verdicts) else None
        )

    async def _await_offers(self, job: str) -> None:
        session = self._session
        unfit = len(self._unfit)
        checked_at = monotonic()
        try:
            while self._wanted > len(self.slots) and len(self._unfit) == unfit:
                offered = await session.retrying(partial(session.call, NEXT_OFFER, OfJob(job)))
                if not (offered.slot or offered.status.state == "Pending") or offered.status.cluster:
                    return
                if offered.slot and await self._offer(job, offered):
                    return
                if monotonic() - checked_at > CHECK_EVERY_S:
                    checked_at = monotonic()
                    if await session.retrying(self._refusal):
                        return
        finally:
            if job not in self.slots:
                with suppress(LidcError):
                    await queries.cancel(session, job)

    async def _offer(self, job: str, offered: Offered) -> bool:
        """Returns whether the job has become an executor."""
        assert offered.slot
        slot = Slot(
            self._session, job, offered.slot, self._session.agent_with(offered.certs), self._slot_options
        )
        self._offered, self._accepted, granted = slot, False, False
        try:
            if self._wanted > len(self.slots):
                slot.make_offer()
            await self._changes.until(lambda: slot.offer is None, OFFER_S)
            slot.offer = None
            answer = partial(self._session.call, ANSWER, Answer(job, offered.reservation, self._accepted))
            granted = (await self._session.retrying(answer)).granted
        finally:
            self._offered = None
            if granted:
                self.slots[job] = slot
                self._tasks.start(self._run(slot), job)
            else:
                slot.lose_tasks("the offer had expired")
        return granted

    async def _run(self, slot: Slot) -> None:
        reason = await slot.run()
        del self.slots[slot.job]
        self._has_worked |= slot.is_ready
        self._false_starts[slot.cluster] = 0 if slot.is_ready else self._false_starts[slot.cluster] + 1
        if slot.unfit or self._false_starts[slot.cluster] >= FALSE_STARTS:
            self._unfit[slot.cluster] = reason
        slot.lose_tasks(reason)
        self.want(self._wanted)
