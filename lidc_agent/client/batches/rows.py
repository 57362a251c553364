"""Plans a batch whose samples a program gives as data, in place of a sheet."""

from collections.abc import Callable, Mapping
from hashlib import sha256

from lidc_agent.apps.params import find_param
from lidc_agent.client.batches.plan import Batch, plan_samples
from lidc_agent.client.jobs.request import Params, build_request
from lidc_agent.client.samples.sample import Sample, name_problem, refuse
from lidc_agent.client.session import Session
from lidc_agent.errors import UsageError
from lidc_agent.protocol.batches import MAX_SAMPLES
from lidc_agent.protocol.lake import Selection
from lidc_agent.protocol.offer import Offer
from lidc_agent.protocol.request import Request


def samples_of(rows: Mapping[str, Params], offer: Offer) -> list[Sample]:
    if not 0 < len(rows) <= MAX_SAMPLES:
        raise UsageError(f"a batch has from 1 to {MAX_SAMPLES:,} samples, and this has {len(rows):,}")
    taken: dict[str, str] = {}
    refuse([problem for name in rows if (problem := name_problem(name, repr(name), taken))])

    def params_of(row: Params) -> dict[str, tuple[str, ...]]:
        given = build_request(offer.name, row, {}, None, None, None).params
        return {find_param(offer, key) or key: values for key, values in given.items()}

    return [Sample(name, f"sample {name}", params_of(row), {}) for name, row in rows.items()]


def series_of(request: Request, source: object) -> bytes:
    """As for a sheet, but it looks at no file. `source` stands for the samples, and not for their values."""
    return sha256(
        ascii((request.app_label.lower(), sorted(request.params.items()), source)).encode()
    ).digest()


async def plan_rows(
    session: Session, request: Request, rows: Mapping[str, Params], selection: Selection
) -> Batch:
    def read(offer: Offer, warn: Callable[[str], None]) -> list[Sample]:
        return samples_of(rows, offer)

    return await plan_samples(session, request, lambda _: series_of(request, sorted(rows)), read, selection)
