"""One checker for each promise, and for quotas and capacity. Each yields what it finds broken in a trial's notes."""

from collections import Counter

from lidc_agent.protocol.jobs import FINAL
from tests.soak.overlay import CPUS, ORG_OF

# Of one kind, to one agent. Only probes go on for as long as a seed lasts.
MOST_CALLS = 600


def restarts(notes):
    yield from (f"an agent did not start again: {text}" for text in notes.unstartable)


def no_controller(notes):
    if notes.newcomer not in (None, "Completed"):
        yield f"with one agent gone, a newcomer's job did not complete: {notes.newcomer}"


def both_sides_agree(notes):
    for start in notes.starts:
        if not notes.may_run(notes.plans[start.name], start.cluster):
            yield f"{start.name} started on {start.cluster}"


def admins_are_obeyed(notes):
    for closed in notes.closed:
        if notes.recovered.get(closed.cluster) is not None:
            continue  # Its backup may be older than the order.
        for start in notes.starts:
            is_meant = start.cluster == closed.cluster and closed.job in (None, start.job)
            if is_meant and not start.was_queued and closed.since < start.at < closed.until:
                yield f"{start.name} started at {start.at:.2f} s, despite {closed}"


def one_outcome(notes):
    for plan in (plan for plan in notes.plans.values() if plan.id):
        told = [job for job in plan.seen if not job.provisional]
        ends = {(job.state, job.outputs) for job in told if job.state in FINAL}
        if plan.forgotten and _may_be_forgotten(notes, plan):
            continue
        if plan.forgotten:
            yield f"{plan.name} was lost"
        elif not (told and told[-1].state in FINAL):
            yield f"{plan.name} never ended: {plan.seen[-1].reason}"
        elif told[-1].state == "Completed" and plan.exit:
            yield f"{plan.name} completed, though its program fails"
        elif told[-1].state == "Cancelled" and not plan.cancelled:
            yield f"{plan.name} was cancelled by nobody"
        elif told[-1].state == "Completed" and plan.after and plan.after.exit:
            yield f"{plan.name} completed, though the step before it fails"
        elif told[-1].state == "Failed" and not (
            plan.exit or _lacks_its_input(plan) or _has_spent_retries(notes, plan, told[-1])
        ):
            yield f"{plan.name} failed with retries left: {told[-1].reason}"
        if _may_end_twice(notes, plan):
            continue
        if len(ends) > 1:
            yield f"{plan.name} ended as {ends}"
        elif told[-1].state == "Completed" and plan.output is None:
            yield f"the result of {plan.name} cannot be fetched"
    for plan in notes.plans.values():
        if plan.output not in (None, plan.name.encode() + plan.input):
            yield f"{plan.name} has a wrong result"


def one_result(notes):
    for plan in (plan for plan in notes.plans.values() if plan.id):
        counts = [len(paths) for paths in plan.results.values()]
        if plan.forgotten or _may_end_twice(notes, plan):
            is_right = all(count == 1 for count in counts)
        else:
            is_right = counts == ([1] if plan.seen[-1].state == "Completed" else [])
        if not is_right:
            yield f"{plan.name} is {plan.seen[-1].state}, with the results {plan.results}"


def _home_was_lost(notes, plan):
    return plan.home in notes.recovered and not plan.after_takeover


def _may_end_twice(notes, plan):
    """A job may end at a home that is then lost, and end again at its successor or after its restore."""
    if not _home_was_lost(notes, plan):
        return False
    is_backed_up = plan.ended_by < (notes.recovered[plan.home] or -1)
    return plan.taken_at <= notes.recovered_until.get(plan.home, -1) and not is_backed_up


def _lacks_its_input(plan):
    return plan.after and not any(job.state == "Completed" for job in plan.after.seen)


def _has_spent_retries(notes, plan, job):
    """Or lost with its home what it needed: its input, or the knowledge of what had become of it."""
    bereft = _home_was_lost(notes, plan) and (
        plan.input or plan.after or not plan.retries or "had it stopped" in job.reason
    )
    return bereft or job.attempts > plan.retries


def _may_be_forgotten(notes, plan):
    """A backup lacks later jobs, and a standby lacks those of which the user was warned."""
    if not _home_was_lost(notes, plan):
        return False
    return plan.uncopied if (backup := notes.recovered[plan.home]) is None else plan.taken_at >= backup


def no_second_start(notes):
    for plan in notes.plans.values():
        starts = [start for start in notes.starts if start.name == plan.name]
        # A lost home may have granted attempts that its successor cannot count.
        most = (1 + plan.retries) * (2 if plan.retries and _home_was_lost(notes, plan) else 1)
        by_job = Counter(start.job for start in starts)
        if (count := max(by_job.values(), default=0)) > most:
            yield f"{plan.name}, with {plan.retries} retries, started {count} times"
        if len(by_job) > 1 + (plan.retry_of or plan).retried:
            yield f"one request made several jobs of {plan.name}"
        if len({(start.cluster, start.attempt) for start in starts}) < len(starts):
            yield f"an attempt of {plan.name} was launched twice"


def privacy(notes):
    if notes.overheard:
        yield f"{len(notes.overheard)} packets showed an input to a relay"
    if notes.pried:
        yield f"another user read {notes.pried}"
    for cluster, names in notes.holds.items():
        for plan in map(notes.plans.get, names):
            if ORG_OF[cluster] != ORG_OF[plan.home] and not notes.may_run(plan, cluster):
                yield f"{cluster} holds the input of {plan.name}"


def reasons(notes):
    told = [job.reason for plan in notes.plans.values() for job in plan.seen]
    for text in (*told, *notes.refusals):
        if len(text.split()) < 3 or "internal error" in text:
            yield f"{text!r} is no reason"


def quotas(notes):
    for start in notes.starts:
        held = Counter()
        for name, cpus in start.busy:
            held[ORG_OF[notes.plans[name].home]] += cpus
        for org, cpus in held.items():
            if cpus > notes.terms.most_cpus(start.cluster, org):
                yield f"{org} had {cpus} CPUs of {start.cluster} at {start.at:.2f} s"


def capacity(notes):
    for start in notes.starts:
        if (cpus := sum(cpus for _, cpus in start.busy)) > CPUS:
            yield f"{start.cluster} ran {cpus} CPUs at {start.at:.2f} s"


def no_endless_exchange(notes):
    for (receiver, kind), count in notes.calls.items():
        if count > MOST_CALLS and not kind.endswith("/probe"):
            yield f"{receiver} was sent {kind} {count} times"


def calm(notes):
    yield from (f"left behind at {place}" for place in notes.leftovers)
    yield from (f"an agent logged: {text}" for text in notes.errors)


CHECKERS = (
    no_controller,
    both_sides_agree,
    admins_are_obeyed,
    one_outcome,
    one_result,
    no_second_start,
    privacy,
    reasons,
    quotas,
    capacity,
    no_endless_exchange,
    calm,
)


def violations(notes):
    checkers = (restarts,) if notes.unstartable else CHECKERS  # That trial was cut short.
    return [f"{checker.__name__}: {text}" for checker in checkers for text in checker(notes)]
