"""The parsers under test. Reading may raise LidcError and nothing else; what was read must pass its check."""

import json
from base64 import b32encode
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from hashlib import sha256
from pathlib import PurePosixPath

from msgspec.structs import replace

from lidc_agent import classad
from lidc_agent.classad.outline import clauses, comparisons
from lidc_agent.errors import LidcError
from lidc_agent.net import name as names
from lidc_agent.net import packet, tlv
from lidc_agent.net.face import Scope
from lidc_agent.net.stream import StreamFace
from lidc_agent.overlay.records import Record
from lidc_agent.protocol.codec import decode, encode
from lidc_agent.protocol.data import DataName, Listing, Manifest
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.request import Request, Submission, parse_uri, read_request, request_name
from lidc_agent.tes.stores.access import canonical
from lidc_agent.trust import signed
from lidc_agent.trust.certificate import Certificate
from lidc_agent.trust.chain import verify_chain
from lidc_agent.trust.invitations import PREFIX, InvitationToken
from lidc_agent.trust.keyring import Keyring
from tests.classad import grammar
from tests.fuzz import backups, files, seeds, sheets, tes, texts
from tests.fuzz.models import MODELS
from tests.orgs import NOW


@dataclass(frozen=True)
class Target:
    seeds: Callable[[], list[bytes]]
    read: Callable[[bytes], object]
    check: Callable[[object, bytes], None]
    # How many examples `make test` draws, of 25 inputs each.
    examples: int = 100

    def __call__(self, data):
        """Returns whether the bytes were accepted."""
        try:
            value = self.read(data)
        except LidcError as error:
            str(error).encode()  # A refusal is printed, or sent back.
            return False
        self.check(value, data)
        return True


def typed(data):
    """As Python reads a command line."""
    return data.decode(errors="surrogateescape")


def unless_refused(ask, *arguments):
    with suppress(LidcError):
        return ask(*arguments)
    return None


def check_message(message, data=b""):
    # By repr, since NaN is not equal to itself, and True is equal to 1.
    assert repr(decode(encode(message), type(message))) == repr(message)


def check_packet(unwrapped, data):
    found, _ = unwrapped
    if found is None:
        return
    assert packet.unwrap(packet.wrap(*unwrapped)) == unwrapped
    found = found.interest if isinstance(found, packet.Nack) else found
    assert names.to_uri(found.name).count("/") == len(found.name)
    # These are read only when they are asked for, so they can be refused only then.
    assert (found.content if isinstance(found, packet.Data) else found.parameters) in data
    if signature := unless_refused(getattr, found, "signature"):
        unless_refused(getattr, signature, "key_locator")
        unless_refused(getattr, signature, "time_s")


class _Transport:
    def set_write_buffer_limits(self, high, low):
        pass

    def abort(self):
        pass


def read_stream(data, chunk_bytes=2**20):
    face, heard = StreamFace(Scope.PEER), []
    face.on_packet = lambda _, *unwrapped: heard.append(unwrapped)
    face.fair_queue.take = lambda party, later: True  # Turns need an event loop.
    face.connection_made(_Transport())
    for at in range(0, len(data), chunk_bytes):
        if not face.closed:
            face.data_received(data[at : at + chunk_bytes])
    return heard, face.closed


def check_stream(whole, data):
    for chunk_bytes in (1, 2 + sum(data) % 97):
        assert read_stream(data, chunk_bytes) == whole
    assert read_stream(b"".join(packet.wrap(*unwrapped) for unwrapped in whole[0]))[0] == whole[0]


def check_name(name, data):
    assert tlv.fields(names.encode(name)) == {names.NAME: data}
    uri = names.to_uri(name)
    assert (uri.count("/"), uri.isascii(), uri.isprintable()) == (len(name), True, True)
    unless_refused(names.number_of, name[-1], names.VERSION)
    if request := unless_refused(read_request, name, Submission()):
        check_message(request)
        check_request(request, data)


def check_request(request, data):
    shown = replace(request, params={}, runtime_s=None, retries=None)
    assert read_request(request_name(request), Submission()) == shown
    assert decode(encode(shown), Request) == shown


def check_data_name(name, data):
    assert DataName.parse(str(name)) == name
    assert DataName.parse(name.short) == name
    assert names.decode(b"".join(name.name)) == name.name
    check_path(name.path)


def check_path(path):
    """It names something inside a folder, and no other spelling names the same."""
    parts = PurePosixPath("/folder", path).parts
    assert (parts[:2], "/".join(parts[2:])) == (("/", "folder"), path)
    assert ".." not in parts and "\0" not in path


def read_message(data):
    index, start, _ = tlv.header(data, 0, len(data))
    return decode(data[start:], MODELS[index % len(MODELS)])


@cache
def _genuine(make_seeds):
    return {packet.parse_data(wire).signature.covered for wire in make_seeds()}


def check_record(record, data):
    check_message(record.body)
    keyring = Keyring(lambda org: True, lambda key_name: seeds.credential("agent").identity.certs)
    if unless_refused(record.verify, keyring, NOW):
        assert packet.parse_data(data).signature.covered in _genuine(seeds.records)


def check_certificate(certificate, data):
    """An org can sign whatever it likes, so the damaged certificate is also tried with a good signature."""
    role, covered = certificate.subject.role, certificate.signature.covered
    by = seeds.certifier(role)
    if unless_refused(verify_chain, (data, *by.identity.certs)):
        assert covered in _genuine(seeds.certificates)
    resigned = tlv.element(packet.DATA, covered + tlv.element(packet.SIGNATURE_VALUE, by.sign(covered)))
    if identity := unless_refused(verify_chain, (resigned, *by.identity.certs)):
        assert identity.principal.org == by.principal.org
        unless_refused(identity.check_valid, NOW)
        for principal in (identity.principal, *identity.chain[0].revocable_as):
            assert decode(encode(principal), Principal) == principal


@cache
def _ads():
    return [
        classad.Ad({name: classad.parse(text) for name, text in ad.items()})
        for ad in (grammar.MY, grammar.TARGET)
    ]


def check_expression(expression, data):
    value = expression.evaluate(*_ads())
    shown = json.dumps(classad.to_json(value), allow_nan=False)
    text = classad.unparse(value)
    assert text.isprintable()
    # A value can be longer or deeper than an expression may be.
    if len(text) <= classad.MAX_LENGTH and sum(map(text.count, "[{")) < 30:
        assert json.dumps(classad.to_json(classad.parse(text).evaluate())) == shown
    parts = [classad.parse(clause) for clause in clauses(expression.text)]
    if classad.is_true(value):
        assert all(classad.is_true(part.evaluate(*_ads())) for part in parts)
    assert all(name in expression.text for _, name, _ in comparisons(expression.text))


def check_manifest(manifest, data):
    check_message(manifest)
    agent = seeds.credential("agent")
    if unless_refused(signed.verify_manifest, data, agent.identity):
        assert packet.parse_data(data).signature.covered in _genuine(seeds.manifests)
    # Its origin may be another org's agent, which can sign whatever it likes.
    resigned = signed.sign_manifest(agent, manifest)
    if verified := unless_refused(signed.verify_manifest, resigned, agent.identity):
        assert verified == manifest
        assert DataName.parse(str(verified.name)) == verified.name


def check_listing(listing, data):
    check_message(listing)
    assert len(listing.digest) == 32
    paths = [entry.path for entry in listing.entries]
    assert len(set(paths)) == len(paths)
    for entry in listing.entries if listing.folder else ():
        check_path(entry.path)
        assert listing.part(entry.path) == Listing(False, (replace(entry, path=""),))
        for folder in map(str, PurePosixPath(entry.path).parents[:-1]):
            assert folder not in paths
            inside = [path.removeprefix(f"{folder}/") for path in paths if path.startswith(f"{folder}/")]
            assert [each.path for each in listing.part(folder).entries] == inside


def read_token(data):
    """As text or, since damage would hardly ever pass the checksum, as a body that is given one."""
    text = PREFIX + b32encode(data + sha256(data).digest()[:4]).decode().rstrip("=")
    return unless_refused(InvitationToken.parse, typed(data)) or InvitationToken.parse(text)


def check_token(token, data):
    assert InvitationToken.parse(token.to_text()) == token


def of_text(examples, read, check):
    return Target(lambda: [text.encode() for text in examples], lambda data: read(typed(data)), check, 15)


TARGETS = {
    "packets": Target(seeds.packets, packet.unwrap, check_packet),
    "streams": Target(seeds.streams, read_stream, check_stream),
    "names": Target(seeds.wire_names, names.decode, check_name),
    "requests": Target(seeds.typed_requests, lambda data: parse_uri(typed(data)), check_request),
    "data-names": Target(seeds.data_names, lambda data: DataName.parse(typed(data)), check_data_name),
    "messages": Target(seeds.messages, read_message, check_message),
    "records": Target(seeds.records, Record, check_record),
    "certificates": Target(seeds.certificates, Certificate.parse, check_certificate),
    "classads": Target(seeds.expressions, lambda data: classad.parse(typed(data)), check_expression),
    "manifests": Target(seeds.manifests, lambda data: signed.unverified(data, Manifest), check_manifest),
    "listings": Target(seeds.listings, lambda data: decode(data, Listing), check_listing),
    "tokens": Target(seeds.tokens, read_token, check_token),
    "environments": of_text(texts.ENVIRONMENTS, texts.read_environment, texts.check_environment),
    "locks": of_text(texts.LOCKS, texts.read_lock, texts.check_lock),
    "patterns": of_text(texts.PATTERNS, texts.read_pattern, texts.check_matches),
    "scripts": of_text(texts.SCRIPTS, texts.read_script, texts.check_script),
    "quantities": of_text(texts.QUANTITIES, texts.read_quantity, texts.check_quantity),
    "dates": of_text(texts.DATES, texts.read_date, texts.check_date),
    "filters": of_text(texts.FILTERS, texts.read_filter, texts.check_filter),
    "slurm": of_text(texts.SLURM, texts.read_slurm, texts.check_slurm),
    "accounts": of_text(texts.ACCOUNTS, texts.read_accounts, texts.check_accounts),
    "sheets": Target(sheets.sheets, sheets.read_sheet, sheets.check_sheet, 15),
    "workbooks": Target(sheets.workbooks, sheets.read_workbook, sheets.check_sheet, 6),
    "sweeps": of_text(sheets.SWEEPS, sheets.read_sweeps, sheets.check_sweeps),
    "tes-tasks": of_text(tes.TASKS, tes.read_task, tes.check_task),
    "tes-urls": of_text(tes.URLS, canonical, tes.check_place),
    "formulas": of_text(texts.FORMULAS, texts.read_formulas, texts.check_formulas),
    "apps": Target(files.apps, files.read_app, files.check_app, 15),
    "policies": Target(files.policies, files.read_policy, files.check_policy, 15),
    "settings": Target(files.settings_files, files.read_settings, files.check_settings, 15),
    "result-records": Target(files.result_records, files.read_result_record, files.check_result_record, 15),
    "backups": Target(backups.undamaged, backups.read_backup, backups.check_restored, 3),
}
