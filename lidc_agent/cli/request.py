"""The options that describe a job or a set of clusters, and the request that they make."""

import re

import click

from lidc_agent.cli.completion import app_names, parameters
from lidc_agent.cli.output import dir_option, json_option, selection_options, stacked
from lidc_agent.client.jobs.request import as_gang, build_request
from lidc_agent.errors import UsageError
from lidc_agent.protocol.request import Request

amount_options = stacked(
    click.option("--cpu", metavar="N", help="CPUs. A new job has the app's by default."),
    click.option("--mem", metavar="SIZE", help="Memory, such as 4GiB."),
    click.option("--disk", metavar="SIZE", help="Scratch disk."),
    click.option("--gpu", metavar="N", help="GPUs."),
    click.option("--nodes", metavar="N", help="Nodes of one Slurm cluster, for MPI. The size is for each."),
    click.option("--time", metavar="TIME", help="The limit on run time, such as 90m."),
)
max_mem_option = click.option(
    "--max-mem", metavar="SIZE", help="After an out-of-memory kill, try twice the memory, up to this."
)
size_options = stacked(
    amount_options,
    click.option(
        "--or", "others", metavar="SIZE", multiple=True, help="Another size that will do: cpu=4,mem=32GiB."
    ),
    click.option("--require", metavar="EXPR", multiple=True, help="Such as 'TARGET.Region == \"EU\"'."),
    click.option("--attr", metavar="KEY=VALUE", multiple=True, help="An attribute of the job, for policies."),
    json_option,
    dir_option,
)
job_options = stacked(
    click.argument("app", shell_complete=app_names),
    click.argument("params", nargs=-1, metavar="[KEY=VALUE]...", shell_complete=parameters),
    size_options,
)
set_options = stacked(
    click.option("--count", metavar="N[..M]", help="How many clusters are in the set."),
    click.option(
        "--such-that", metavar="EXPR", multiple=True, help="For the set, such as 'sum(Cpus) >= 200'."
    ),
    click.option("--within", metavar="TIME", help="The longest round trip in the set, such as 20ms."),
    click.option("--apart", metavar="TIME", help="Every round trip in the set is longer than this."),
)
# These do not bear on whether a cluster takes the job, so `policy test` has none of them.
submit_options = stacked(
    click.option("--name", metavar="NAME", help="A name by which `lidc jobs` finds it."),
    click.option("--label", "labels", metavar="KEY=VALUE", multiple=True, help="A label, for the same."),
    max_mem_option,
    click.option("--rank", metavar="EXPR", help="Prefer the cluster for which this is highest."),
    click.option("--retries", metavar="N", help="Further attempts after a cluster fails. Default: 3."),
    click.option("--retry-failed", is_flag=True, help="Use the retries also when the program fails."),
    click.option("--lease", metavar="TIME", help="How long its cluster may be out of touch. Default: 1h."),
    click.option(
        "--each",
        metavar="SHEET",
        multiple=True,
        help="A job for each row of a sample sheet, or each sample of a pattern: 'query=reads/*.fa'.",
    ),
    click.option(
        "--column",
        "columns",
        metavar="NAME=HEADER",
        multiple=True,
        help="Read a parameter, a size or `sample` from that column of the sheet. NAME= reads it from none. "
        "'=HEADER' says that the column does not matter.",
    ),
    selection_options,
    click.option("--no-cache", is_flag=True, help="Run it even if its result is already known."),
    set_options,
    click.option("--start-within", metavar="TIME", help="For all parts of a gang. Default: 10m."),
)


def all_of(texts: tuple[str, ...]) -> str:
    return texts[0] if len(texts) == 1 else " && ".join(f"({text})" for text in texts)


def read_job(
    app: str,
    params: tuple[str, ...],
    require: tuple[str, ...],
    attr: tuple[str, ...],
    others: tuple[str, ...],
    rank: str | None = None,
    no_cache: bool = False,
    retry_failed: bool = False,
    count: str | None = None,
    such_that: tuple[str, ...] = (),
    within: str | None = None,
    apart: str | None = None,
    start_within: str | None = None,
    name: str | None = None,
    labels: tuple[str, ...] = (),
    **settings: str | None,
) -> Request:
    values: dict[str, list[str]] = {}
    for key, value in map(split_pair, params):
        values.setdefault(key, []).append(value)
    attrs = {key: _attribute(value) for key, value in map(split_pair, attr)}
    request = build_request(
        app,
        values,
        settings,
        all_of(require),
        rank,
        attrs,
        map(_alternative, others),
        not no_cache,
        retry_failed,
        name,
        _labels(labels),
    )
    return as_gang(request, count, all_of(such_that) or None, within, apart, start_within)


def _labels(texts: tuple[str, ...]) -> dict[str, str]:
    labels: dict[str, str] = {}
    for text in texts:
        key, equals, value = text.partition("=")
        if not equals:
            raise UsageError(f"--label {text[:100]!r} is not KEY=VALUE")
        if labels.setdefault(key, value) != value:
            raise UsageError(f"--label {key[:100]} is given twice; a label has one value")
    return labels


def _alternative(text: str) -> dict[str, str]:
    words = re.split(r"[,;&\s]+(?=[A-Za-z]+\s*=)", text.strip(",; "))
    if not all("=" in word for word in words):
        raise UsageError(f"--or {text[:100]!r} is not a size; write it like cpu=4,mem=32GiB")
    return {key.strip(): value for key, value in map(split_pair, words)}


def split_pair(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not (key and equals):
        hint = (
            "a sample sheet goes after --each"
            if text.lower().endswith((".csv", ".tsv"))
            else "write it with no space at the '='; for several files, repeat the key, and put a pattern in quotes"
        )
        raise UsageError(f"{text!r} is not KEY=VALUE; {hint}")
    return key, value


def _attribute(text: str) -> str | int | float | bool:
    """A bare word is a string; quotes make one of a number."""
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if re.fullmatch(r"-?(0|[1-9][0-9]{0,17})", text):
        return int(text)
    if re.fullmatch(r"-?[0-9]*\.[0-9]+([eE][-+]?[0-9]{1,2})?", text):
        return float(text)
    return text[1:-1] if re.fullmatch('".*"', text) else text
