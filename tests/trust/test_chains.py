import stat
from pathlib import Path

import pytest
from Cryptodome.PublicKey import ECC
from hypothesis import given
from hypothesis import strategies as st
from ndn.app_support.security_v2 import parse_certificate
from ndn.encoding import ContentType, parse_data
from ndn.security import verify_ecdsa

from lidc_agent import LidcError
from lidc_agent.errors import UsageError
from lidc_agent.protocol.identity import Principal
from lidc_agent.trust import schema
from lidc_agent.trust.certificate import DAY_S, Certificate, issue
from lidc_agent.trust.chain import verify_chain
from lidc_agent.trust.invitations import InvitationToken
from lidc_agent.trust.keys import PrivateKey, Untrusted, seal, unseal
from tests.orgs import NOW, StillHost, make_org

TOKEN = InvitationToken("org", bytes(32), ("hpc.example.org:6464",), bytes(range(16)))


def certify(by, role, org):
    key = PrivateKey.generate(StillHost("new"))
    wire = issue(
        Principal(org, role, "mallory"), key.public, by.key, Certificate.parse(by.identity.certs[0]), NOW
    )
    return (wire, *by.identity.certs)


def test_a_new_orgs_chains_verify_and_python_ndn_reads_them(tmp_path):
    keys = make_org(tmp_path, "uni-a")
    for role, shown in (("agent", "uni-a/main"), ("user", "ada@uni-a")):
        leaf, issuer, root = certs = keys.identity(role).certs
        assert str(verify_chain(certs).principal) == shown
        assert parse_certificate(leaf).meta_info.content_type == ContentType.KEY
        for signed, by in ((leaf, issuer), (issuer, root), (root, root)):
            assert verify_ecdsa(ECC.import_key(bytes(parse_certificate(by).content)), parse_data(signed)[3])


def test_private_keys_are_for_their_owner_alone_and_a_loose_one_is_refused(tmp_path):
    keys = make_org(tmp_path, "a")
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in keys.folder.glob("*.key")}
    assert modes == dict.fromkeys(["root.key", "issuer.key", "agent.key", "user.key"], 0o600)
    keys.key_path("agent").chmod(0o644)
    with pytest.raises(LidcError, match=r"agent\.key: other accounts can read"):
        keys.credential("agent")


@pytest.mark.parametrize(
    ("signer", "role"),
    [("user", "user"), ("user", "agent"), ("agent", "user"), ("issuer", "issuer"), ("root", "user")],
)
def test_the_schema_decides_who_certifies_whom(tmp_path, signer, role):
    by = make_org(tmp_path, "a").credential(signer)
    with pytest.raises(Untrusted, match="may not certify"):
        verify_chain(certify(by, role, by.principal.org))


def test_an_org_cannot_certify_for_another_even_under_the_same_name(tmp_path):
    real, namesake = make_org(tmp_path, "a"), make_org(tmp_path, "namesake", label="a")
    victim = real.identity("root").principal.org
    forged = certify(namesake.credential("issuer"), "user", victim)
    with pytest.raises(Untrusted, match="may not certify"):
        verify_chain(forged)
    with pytest.raises(Untrusted, match="signature is wrong"):
        verify_chain((forged[0], *real.identity("issuer").certs))
    key = namesake.key("root")
    with pytest.raises(Untrusted, match="do not lead to its org's root"):
        verify_chain((issue(Principal(victim, "root", "root"), key.public, key, None, NOW),))


def test_a_chain_that_stops_short_of_the_root_is_refused(tmp_path):
    certs = make_org(tmp_path, "a").identity("user").certs
    for short in (certs[:2], certs[:1], ()):
        with pytest.raises(Untrusted):
            verify_chain(short)


def test_a_certificate_holds_only_within_its_dates(tmp_path):
    user = make_org(tmp_path, "a").identity("user")
    user.check_valid(NOW - 600)
    for now in (NOW - 2 * DAY_S, NOW + 366 * DAY_S):
        with pytest.raises(Untrusted, match="the clock here says"):
            user.check_valid(now)


def test_a_sealed_message_opens_for_its_two_ends_and_nobody_else():
    host = StillHost("seal")
    one, other, third = (PrivateKey.generate(host) for _ in range(3))
    sealed = seal(one.message_key(other.public, b"salt", b"request"), b"private", host)
    assert unseal(other.message_key(one.public, b"salt", b"request"), sealed) == b"private"
    for key in (
        third.message_key(one.public, b"salt", b"request"),
        other.message_key(one.public, b"salt", b"answer"),
    ):
        with pytest.raises(Untrusted):
            unseal(key, sealed)


def test_the_schema_in_keys_is_the_one_in_force():
    assert (Path(__file__).parents[2] / "keys/schema.lvs").read_text() == Path(schema.__file__).with_name(
        "schema.lvs"
    ).read_text()


def test_a_token_survives_mail_and_never_shows_in_a_log():
    text = TOKEN.to_text()
    for pasted in (text, f' "{text}"\r\n', text.upper(), f"{text[:70]}\n  {text[70:]}"):
        assert InvitationToken.parse(pasted) == TOKEN
    assert "secret" not in repr(TOKEN)


@given(st.integers(0, len(TOKEN.to_text()) - 2), st.sampled_from(["", "a", "7", "é"]))
def test_a_damaged_token_is_refused_with_the_cause(at, replacement):
    text = TOKEN.to_text()
    if replacement != text[at]:
        with pytest.raises(UsageError, match=r"not a token|cut short"):
            InvitationToken.parse(text[:at] + replacement + text[at + 1 :])
