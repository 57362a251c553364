"""Which of a cluster's definitions of an app takes a request."""

from collections.abc import Iterable, Mapping, Sequence

from lidc_agent.apps.catalog import select
from lidc_agent.apps.params import check_request, find_param
from lidc_agent.errors import UsageError
from lidc_agent.protocol.data import Manifest
from lidc_agent.protocol.offer import Offer
from lidc_agent.protocol.request import Request

_KINDS = {"file": "a file", "files": "a file", "dir": "a folder"}


def choose_offer(
    offers: Iterable[Offer], request: Request, inputs: Mapping[str, Sequence[Manifest]]
) -> tuple[Offer, dict[str, tuple[str, ...]]]:
    """The newest offer that takes the request, and the values as it reads them.

    `inputs` has the datasets behind the file parameters. An offer must agree on which parameters those
    are, so that text never passes for a file's name.
    """
    values = request.params | {param: tuple(m.name.base for m in found) for param, found in inputs.items()}
    errors = []
    for offer in select(offers, request.app, request.version):
        try:
            checked = check_request(offer, values)
            for typed in values:
                wanted = _KINDS.get(offer.params[find_param(offer, typed) or typed].type, "text")
                for given in ["a folder" if m.folder else "a file" for m in inputs.get(typed, ())] or [
                    "text"
                ]:
                    if given != wanted:
                        raise UsageError(f"parameter {typed!r} of {offer} takes {wanted}, not {given}")
            return offer, checked
        except UsageError as error:
            errors.append(error)
    raise errors[0] if errors else UsageError(f"it does not offer {request.app_label}")
