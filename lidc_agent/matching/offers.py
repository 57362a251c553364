"""Which of a cluster's definitions of an app takes a request."""

from collections.abc import Iterable, Mapping, Sequence

from lidc_agent.apps.catalog import select
from lidc_agent.apps.params import check_request, find_param
from lidc_agent.apps.references import names, references
from lidc_agent.errors import UsageError
from lidc_agent.protocol.data import Manifest
from lidc_agent.protocol.offer import Offer
from lidc_agent.protocol.request import Request

_KINDS = {"file": "a file", "files": "a file", "dir": "a folder", "paths": "a file or a folder"}


def offers_for(offers: Iterable[Offer], request: Request) -> list[Offer]:
    """The newest first."""
    return [offer for offer in select(offers, request.app, request.version) if offer.serves(request.edition)]


def choose_offer(
    offers: Sequence[Offer], request: Request, inputs: Mapping[str, Sequence[Manifest]]
) -> tuple[Offer, dict[str, tuple[str, ...]]]:
    """The newest offer that takes the request, and the values as it reads them.

    `inputs` has the datasets behind the file parameters. An offer must agree on which those are, so that text
    never passes for a file's name.
    """
    values = request.params | {param: tuple(m.name.base for m in found) for param, found in inputs.items()}
    errors = []
    for offer in offers_for(offers, request):
        try:
            checked = check_request(offer, values)
            check_kinds(offer, {typed: inputs.get(typed, ()) for typed in values})
            named = references(offer, request.params)
            for typed, meant in named.items():
                found = inputs.get(typed, ())
                if len(found) != len(meant) or not all(map(names, meant, found)):
                    raise UsageError(f"for parameter {typed!r}, its {offer} means {meant[0].name[:200]}")
            if stray := inputs.keys() - named.keys():
                raise UsageError(f"its {offer} reads no dataset for the parameter {min(stray)[:64]!r}")
            return offer, checked
        except UsageError as error:
            errors.append(error)
    if errors or not select(offers, request.app, request.version):
        raise errors[0] if errors else UsageError(f"it does not offer {request.app_label}")
    raise UsageError(f"its {request.app} is not the version that the batch began with")


def check_kinds(offer: Offer, inputs: Mapping[str, Sequence[Manifest]]) -> None:
    for typed, found in inputs.items():
        declared = offer.params[find_param(offer, typed) or typed].type
        if declared == "paths" and found:
            continue
        wanted = _KINDS.get(declared, "text")
        for given in ["a folder" if manifest.folder else "a file" for manifest in found] or ["text"]:
            if given != wanted:
                raise UsageError(f"parameter {typed!r} of {offer} takes {wanted}, not {given}")
