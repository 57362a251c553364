"""What must hold after a chaos run. No I/O, so the checks can be shown to fail."""

from collections import Counter


def violations(jobs, starts, logs):
    """`starts` has each token's starts, and `logs` has each agent's log by its name."""
    for job in jobs:
        own = starts.get(job.token, [])
        for problem in (*_of_starts(job, own), *_of_ending(job), *_of_result(job, own)):
            yield f"{job.token} ({job.id} at {job.home}, retries={job.options['retries']}) {problem}"
    for job_id, count in Counter(job.id for job in jobs if job.id).items():
        if count > 1:
            yield f"{count} jobs were given the id {job_id}"
    for name, log in logs.items():
        for line in log.splitlines():
            if " ERROR " in line or line.startswith("Traceback"):
                yield f"{name} logged: {line}"


def _of_starts(job, starts):
    started = len(starts)
    if len({start.attempt for start in starts}) < started:
        yield "started the same attempt twice"
    if started > job.options["retries"] + 1:
        yield f"started {started} times"
    if job.answers and started > job.answers[0].attempts:
        yield f"started {started} times in {job.answers[0].attempts} attempts"


def _of_ending(job):
    if not job.answers:
        if job.id:
            yield "never ended"
        return
    end = job.answers[0]
    if later := next((answer for answer in job.answers if _outcome(answer) != _outcome(end)), None):
        yield f"changed from {_outcome(end)} to {_outcome(later)}"
    # No program here fails and nobody cancels, so only the loss of every attempt can end a job otherwise.
    if end.state != "Completed" and (end.state != "Failed" or end.attempts <= job.options["retries"]):
        yield f"is {end.state} after {end.attempts} attempts: {end.reason}"


def _of_result(job, starts):
    if not job.answers:
        return
    end = job.answers[0]
    if end.state != "Completed":
        if end.outputs:
            yield f"is {end.state} and has a result"
    elif len(job.outputs) != 1:
        yield f"has {len(job.outputs)} outputs"
    elif job.outputs[0] not in starts:
        yield f"has the output of {job.outputs[0]}, which is none of its starts"
    elif job.outputs[0].cluster != end.cluster:
        yield f"completed on {end.cluster}, and has the output of {job.outputs[0].cluster}"


def _outcome(job):
    return job.state, job.cluster, job.exit_code, job.attempts, job.outputs
