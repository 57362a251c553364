"""`lidc find`."""

import sys
from dataclasses import asdict
from pathlib import Path

import click

from lidc_agent.cli.connect import in_session
from lidc_agent.cli.groups import matrix_options
from lidc_agent.cli.output import dir_option, json_option, show, show_json, tell
from lidc_agent.cli.request import all_of, set_options
from lidc_agent.client import cluster_sets
from lidc_agent.client.jobs import submission
from lidc_agent.client.jobs.request import build_query
from lidc_agent.client.session import Session
from lidc_agent.errors import UsageError
from lidc_agent.grouping.matrix import read_matrix
from lidc_agent.units import parse_mbps, parse_ms

_VERDICTS = {
    "optimal": "No set is better",
    "found": "This is the best that was found, and a better one may exist",
    "impossible": "There is no such set",
    "unknown": "No such set was found, and one may exist",
}


@click.command()
@set_options
@click.option("--bandwidth", metavar="RATE", help="The least between any two of them, such as 1Gbit/s.")
@click.option("--require", metavar="EXPR", multiple=True, help="For each cluster, such as 'TARGET.Gpus > 0'.")
@click.option("--rank", metavar="EXPR", help="The best set has the most of this, such as '-sum(Price)'.")
@click.option("--app", metavar="APP", help="Only clusters that would run this app for you. Default: any.")
@click.option("--timeout", metavar="TIME", default="5s", help="How long to search. Default: 5s.")
@matrix_options
@json_option
@dir_option
def find(
    count: str | None,
    such_that: tuple[str, ...],
    within: str | None,
    apart: str | None,
    bandwidth: str | None,
    require: tuple[str, ...],
    rank: str | None,
    app: str | None,
    timeout: str,
    matrix: Path | None,
    unit: str | None,
    as_json: bool,
) -> None:
    """Find a set of clusters that would take your jobs, and print their names. Exits 1 if there is none.

    Without --rank, the smallest set is the best.
    """
    if count is None:
        raise UsageError("say how many clusters, as in --count 3 or --count 2..5")
    if ((app or bandwidth) and matrix) or (unit and not matrix):
        raise UsageError("--unit goes with --matrix, and --app and --bandwidth do not")
    query = build_query(count, all_of(such_that), rank, within, apart)
    least_mbps = None if bandwidth is None else parse_mbps(bandwidth)
    timeout_s = parse_ms(timeout, "--timeout") / 1000
    trial = cluster_sets.dry_run_of(app, all_of(require))

    async def live(session: Session) -> cluster_sets.Found:
        await submission.warn_of_mistakes(session, trial.request.require, "", {})
        return await cluster_sets.find(session, query, trial, timeout_s, least_mbps)

    if matrix:
        found = cluster_sets.find_in_matrix(
            read_matrix(matrix, unit or "ms"), query, trial.request.require, timeout_s
        )
    else:
        found = in_session(live)
    if as_json:
        show_json(asdict(found))
    else:
        for cluster in found.clusters:
            show(cluster)
        details = (
            found.rank is not None and f"its rank is {found.rank:g}",
            found.rtts and f"round trips are {found.rtts}",
            found.bandwidths and f"bandwidths are {found.bandwidths}",
        )
        tell("; ".join(text for text in (_VERDICTS[found.verdict], *details, found.note) if text) + ".")
    sys.exit(not found.clusters)
