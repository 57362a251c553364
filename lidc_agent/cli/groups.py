"""`lidc groups`."""

from collections.abc import Callable, Sequence
from math import comb
from pathlib import Path

import click

from lidc_agent.cli.output import dir_option, json_option, show, show_json, show_table, stacked, tell
from lidc_agent.errors import UsageError
from lidc_agent.units import UNITS_MS, format_mbps, parse_mbps, parse_ms

# Cluster names, nested by zone, group and site.
Tree = Sequence[Sequence[Sequence[Sequence[str]]]]
# Two clusters, and the Mbit/s between them.
Links = Sequence[tuple[str, str, float]]
MOST_LINKS_SHOWN = 20

matrix_options = stacked(
    click.option(
        "--matrix", type=click.Path(dir_okay=False, path_type=Path), help="A table of RTTs; needs no agent."
    ),
    click.option(
        "--unit", type=click.Choice(list(UNITS_MS), case_sensitive=False), help="Of its numbers. Default: ms."
    ),
)


@click.command()
@matrix_options
@click.option("--within", metavar="TIME", help="How close a group's members are. Default: 10ms.")
@click.option(
    "--bandwidth", metavar="RATE", help="Part members whose link is slower than this, such as 1Gbit/s."
)
@click.option(
    "--method",
    type=click.Choice(["auto", "landmark", "relative", "markov"], case_sensitive=False),
    default="auto",
    help="Default: auto, which is what agents do.",
)
@json_option
@dir_option
def groups(
    matrix: Path | None,
    unit: str | None,
    within: str | None,
    bandwidth: str | None,
    method: str,
    as_json: bool,
) -> None:
    """Draw the overlay's zones, groups and sites, or those of a matrix of round-trip times."""
    if matrix is None and (unit or method != "auto"):
        raise UsageError(
            "--unit and --method go with --matrix; live agents measure too few pairs for the others"
        )
    if matrix and bandwidth:
        raise UsageError(
            "--bandwidth uses the rates that agents have measured, so it cannot go with --matrix"
        )
    within_ms = None if within is None else parse_ms(within, "--within")
    least_mbps = None if bandwidth is None else parse_mbps(bandwidth)
    tree, roles, links = (
        (_of_matrix(matrix, unit, within_ms, method), {}, ()) if matrix else _live(within_ms, least_mbps)
    )
    if least_mbps:
        _tell_unmeasured(tree, links)
    if as_json:
        flat = {"groups": [_members(group) for zone in tree for group in zone]}
        sites = [site for zone in tree for group in zone for site in group]
        zones = [[name for group in zone for name in _members(group)] for zone in tree]
        levels = {"zones": zones, "sites": sites} if method == "auto" else {}
        rates = [{"clusters": [one, other], "mbps": mbps} for one, other, mbps in links]
        show_json(flat | levels | ({} if matrix else {"bandwidths": rates}))
    elif method == "auto":
        _draw(tree, roles)
        _show_links(links)
    else:
        for group in tree[0]:
            show(", ".join(_members(group)))


def _members(group: Sequence[Sequence[str]]) -> list[str]:
    return [name for site in group for name in site]


def _of_matrix(path: Path, unit: str | None, within_ms: float | None, method: str) -> Tree:
    from lidc_agent.grouping import methods
    from lidc_agent.grouping.hierarchy import WITHIN_MS
    from lidc_agent.grouping.matrix import Matrix, read_matrix

    matrix, within_ms = read_matrix(path, unit or "ms"), within_ms or WITHIN_MS
    if not unit and len(matrix.names) > 20 and max(map(max, matrix.times_ms)) < WITHIN_MS:
        tell("warning: every time in it is under 10 ms; if they are in seconds, give --unit s")
    if method == "auto":
        rows = methods.auto(matrix, within_ms)
    else:
        flat: dict[str, Callable[[Matrix, float], methods.Groups]] = {
            "landmark": methods.by_landmarks,
            "relative": methods.by_relative,
            "markov": methods.by_markov,
        }
        rows = [[[group] for group in flat[method](matrix, within_ms)]]
    ordered = sorted(sorted(sorted(map(sorted, group)) for group in zone) for zone in rows)
    return [[[[matrix.names[row] for row in site] for site in group] for group in zone] for zone in ordered]


def _live(within_ms: float | None, least_mbps: float | None) -> tuple[Tree, dict[str, str], Links]:
    from lidc_agent.cli.connect import in_session
    from lidc_agent.protocol.overview import GROUPS, Within

    found = in_session(lambda session: session.call(GROUPS, Within(within_ms, least_mbps)))
    if found.unplaced:
        tell(f"No position yet: {', '.join(found.unplaced[:20])}.")
    return (
        found.zones,
        dict.fromkeys(found.super_peers, " (super-peer)"),
        [(x.one, x.other, x.mbps) for x in found.links],
    )


def _tell_unmeasured(tree: Tree, links: Links) -> None:
    from lidc_agent.grouping.bandwidth import HOW_MEASURED

    groups = [_members(group) for zone in tree for group in zone]
    group_of = {name: number for number, names in enumerate(groups) for name in names}
    measured = sum(one in group_of and group_of[one] == group_of.get(other) for one, other, _ in links)
    if unmeasured := sum(comb(len(names), 2) for names in groups) - measured:
        tell(f"Pairs that share a group with no measured bandwidth: {unmeasured:,}; {HOW_MEASURED}.")


def _show_links(links: Links) -> None:
    if links:
        show()
        rows = [(one, other, format_mbps(mbps)) for one, other, mbps in links[:MOST_LINKS_SHOWN]]
        show_table([("BETWEEN", "AND", "MEASURED"), *rows])
    if len(links) > MOST_LINKS_SHOWN:
        tell(f"{len(links) - MOST_LINKS_SHOWN:,} faster links are left out; --json has them.")


def _draw(tree: Tree, roles: dict[str, str]) -> None:
    for zone in tree:
        show(f"zone {zone[0][0][0]}")
        for group in zone:
            last = group is zone[-1]
            show(f"{'└' if last else '├'}── group {group[0][0]}")
            for site in group:
                names = ", ".join(name + roles.get(name, "") for name in site)
                label = f"site {names}" if len(site) > 1 else names
                show(f"{' ' if last else '│'}   {'└' if site is group[-1] else '├'}── {label}")
