"""Assembles a home: the part of an agent that takes its own users' jobs and sees them through."""

import asyncio
import logging
from collections.abc import Callable

from lidc_agent.folder.layout import Folder
from lidc_agent.home.accounting import Accounting
from lidc_agent.home.batches.reruns import Reruns
from lidc_agent.home.batches.service import Batches
from lidc_agent.home.batches.upgrades import Upgrades
from lidc_agent.home.collect import Collector
from lidc_agent.home.commands import Commands
from lidc_agent.home.dispatch import Dispatcher
from lidc_agent.home.driver import Driver, Workers
from lidc_agent.home.events import Cancelled
from lidc_agent.home.failover.adoption import Adoption
from lidc_agent.home.failover.epochs import Epochs
from lidc_agent.home.failover.reads import FailoverReads, LocalRunner
from lidc_agent.home.failover.replication import Replication
from lidc_agent.home.failover.standby import Standby
from lidc_agent.home.failover.takeover import Takeover
from lidc_agent.home.feed import Feeds
from lidc_agent.home.gangs import Gangs
from lidc_agent.home.inputs import Inputs
from lidc_agent.home.installations import Installations
from lidc_agent.home.leases import Leases
from lidc_agent.home.logs import Logs
from lidc_agent.home.lookup import Lookup
from lidc_agent.home.news import NewsWatcher
from lidc_agent.home.pending_reasons import PendingReasons
from lidc_agent.home.provenance import Provenances
from lidc_agent.home.queries import Queries
from lidc_agent.home.reports import ReportHandler
from lidc_agent.home.result_cache import ResultCache
from lidc_agent.home.retention import JobRetention
from lidc_agent.home.retries import Retries
from lidc_agent.home.scheduler.decide import Scheduler
from lidc_agent.home.scheduler.driver import SchedulerDriver
from lidc_agent.home.scheduler.estimates import Estimator
from lidc_agent.home.scheduler.events import PoliciesChanged
from lidc_agent.home.scheduler.explain import Explainer
from lidc_agent.home.scheduler.matcher import Matcher
from lidc_agent.home.scheduler.offers import Offers
from lidc_agent.home.scheduler.placement import Facts
from lidc_agent.home.scheduler.reserve import Reserver
from lidc_agent.home.scheduler.terms import TermsCache
from lidc_agent.home.short_logs import ShortLogExpiry
from lidc_agent.home.status import Statuses
from lidc_agent.home.store.batches import BatchStore
from lidc_agent.home.store.jobs import JobStore
from lidc_agent.home.store.replicas import ReplicaStore
from lidc_agent.home.store.results import ResultStore
from lidc_agent.home.store.runs import RunStore
from lidc_agent.home.submit import Limits, Submissions
from lidc_agent.home.validation import Validator
from lidc_agent.host.audit import Audit
from lidc_agent.host.clock import Host
from lidc_agent.host.signal import Signal
from lidc_agent.host.storage import Database
from lidc_agent.host.tasks import Tasks, insist
from lidc_agent.lake.service import Lake
from lidc_agent.matching.policy import PolicySet
from lidc_agent.matching.store import UsageStore
from lidc_agent.overlay.rpc import Rpc
from lidc_agent.overlay.view import View
from lidc_agent.trust.chain import Credential

log = logging.getLogger(__name__)


class Home:
    def __init__(
        self,
        rpc: Rpc,
        view: View,
        credential: Credential,
        audit: Audit,
        host: Host,
        database: Database,
        folder: Folder,
        lake: Lake,
        policies: Callable[[], PolicySet],
        local_runner: LocalRunner,
    ) -> None:
        # The agent must stop, for this reason. With no reason, it must start again, since its retirement is void.
        self.must_stop: Signal[str] = Signal()
        self._view = view
        self._policies = policies
        self._tasks = Tasks()
        self._has_lost_jobs = False

        # What is stored.
        batch_store, replicas = BatchStore(database), ReplicaStore(database)
        self.jobs = jobs = JobStore(database, batch_store, lake.catalog, audit, host)
        self.epochs = epochs = Epochs(rpc, view, database)
        batches = Batches(batch_store, jobs, lake)
        inputs = Inputs(view, jobs, batches, lake, credential, host)

        # Placing jobs.
        self.terms = terms = TermsCache(rpc, view, policies, host)
        self.matcher = matcher = Matcher(view, terms, policies)
        self.estimator = estimator = Estimator(RunStore(database), jobs.active, lake.holders, view, host)
        installations = Installations(rpc, view, database, host)
        results = ResultStore(database, lambda: lake.options.share_results)
        result_cache = ResultCache(results, jobs, matcher, installations, lake)
        facts = Facts(matcher, estimator, jobs.get, inputs.problem, result_cache.keys_of, host.random)
        self._scheduler = scheduler = Scheduler(facts)
        self.pending_reasons = PendingReasons(scheduler.queues, jobs.active, matcher)
        statuses = Statuses(jobs, scheduler, result_cache, estimator, rpc, view)
        offers = Offers(rpc, view, jobs, statuses.brief)
        reserver = Reserver(rpc, credential, view.keyring, host)
        scheduling = SchedulerDriver(scheduler, rpc, jobs, matcher, reserver, offers)

        # Surviving a lost home.
        standby = Standby(rpc, view, replicas, lake)
        failover_reads = FailoverReads(rpc, view, replicas, local_runner, statuses.brief)
        takeover = Takeover(
            rpc, matcher, jobs, epochs, Adoption(jobs, batch_store, replicas, inputs, epochs), database
        )
        self.replication = Replication(rpc, view, jobs, takeover, inputs, folder.settings.standby)

        # Seeing granted jobs through.
        accounting = Accounting(view.me, UsageStore(database, host), estimator, result_cache, lake.holders)
        collector = Collector(rpc, view, jobs, lake, accounting, scheduling)
        ReportHandler(rpc, jobs, takeover, inputs, collector, accounting)
        self.workers = Workers(
            inputs=inputs,
            result_cache=result_cache,
            scheduler=scheduling,
            dispatcher=Dispatcher(rpc, jobs, epochs, scheduling, lake.delegations, policies),
            leases=Leases(rpc, view, jobs),
            gangs=Gangs(jobs, lake),
            offers=offers,
            takeover=takeover,
            replication=self.replication,
        )
        self._driver = Driver(jobs, self.workers)
        self._collector = collector
        self.retention = JobRetention(jobs, batches, results, lake.catalog, self.replication.send)
        self._short_logs = ShortLogExpiry(jobs, lake)

        # Answering users.
        lookup = Lookup(jobs, batch_store, epochs, rpc, view)
        validator = Validator(rpc, view, inputs, lake, policies)
        upgrades = Upgrades(view, installations, batch_store, jobs)
        self.limits = Limits(view.me, jobs, scheduler, (folder.state, folder.lake))
        submissions = Submissions(
            jobs, epochs, self.limits, validator, inputs, batches, Retries(rpc, jobs, batch_store)
        )
        Commands(rpc, lookup, submissions, batches, statuses, self.workers)
        queries = Queries(rpc, lookup, statuses, batches, Explainer(rpc, matcher, validator), failover_reads)
        feeds = Feeds(rpc, epochs, NewsWatcher(lookup, queries, Logs(rpc, lookup, lake, failover_reads)))
        Provenances(rpc, lookup, lake)
        Reruns(rpc, batches, jobs, upgrades)
        self._serving = feeds, upgrades, installations, failover_reads, standby, terms

        takeover.mark_restored_jobs()
        view.trust_changed.connect(self._trust_changed)

    def start(self) -> None:
        if not self.epochs.loss:
            self._driver.act_on(self.jobs.resume())
        self._review_epoch()
        self._tasks.start(self._driver.run())
        self._tasks.start(self._short_logs.run())

    async def close(self) -> None:
        await self._tasks.close()
        await self._stop_deciding()
        for part in self._serving:
            await part.close()

    def policies_changed(self) -> None:
        self.workers.offers.end_executors(lambda runner: not self._policies()(runner.org).send)
        self.workers.scheduler.tell(PoliciesChanged())

    def cancel_all(self, reason: str) -> None:
        for job_id in self.jobs.unsettled_ids():
            self.jobs.apply(job_id, Cancelled(reason))

    async def _stop_deciding(self) -> None:
        await asyncio.gather(self.workers.close(), self._collector.close())

    def _review_epoch(self) -> None:
        loss = self.epochs.loss
        if not loss:
            if self._has_lost_jobs:
                self.must_stop.emit("")
            else:
                self.workers.takeover.review()
            return
        if self.epochs.is_duplicate:
            self.must_stop.emit(loss)
        else:
            log.warning("%s; its lake can still be read here", loss)
        self._has_lost_jobs = True
        self._tasks.start(self._stop_deciding())

    def _trust_changed(self, orgs: set[str]) -> None:
        if self._view.me.org.key in orgs:
            self._review_epoch()
            self._tasks.start(insist(self._cancel_revoked))

    def _cancel_revoked(self) -> None:
        for job in self.jobs.unsettled() if self._view.revocations else ():
            if cause := self._view.revocations.covers(job.proof.certs):
                self.jobs.apply(job.id, Cancelled(f"cancelled, because {cause}"))
