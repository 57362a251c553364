"""What each cluster says to a job, as `why`, `submit --dry-run` and `policy test` print it."""

from collections.abc import Sequence

from lidc_agent.cli.output import show
from lidc_agent.protocol.jobs import Verdict


def verdict_json(verdict: Verdict) -> dict[str, object]:
    fields = ("size", "side", "rule", "clause", "when", "message", "change", "estimate")
    told = {field: getattr(verdict, field) or None for field in fields}
    return {"cluster": verdict.cluster, "reason": verdict.text} | told | {"values": verdict.values}


def show_verdicts(verdicts: Sequence[Verdict]) -> None:
    for verdict in verdicts:
        size = f", for {verdict.size}" if verdict.size else ""
        show(f"{verdict.cluster}{size}: {verdict.text}")
        details = {
            "clause": verdict.clause,
            "applies if": verdict.when,
            "values": "; ".join(f"{name} is {value}" for name, value in verdict.values.items()),
            "message": verdict.message,
            "try": verdict.change,
            "estimate": verdict.estimate,
        }
        for label, text in details.items():
            if text:
                show(f"    {label:<11} {text}")
