import pytest

from lidc_agent import LidcError
from lidc_agent.host.clock import Host
from lidc_agent.net import name as names
from lidc_agent.net.packet import make_data, parse_data
from lidc_agent.overlay.liveness import Liveness
from lidc_agent.overlay.records import Record, announce, introduce, report_absence
from lidc_agent.overlay.view import View
from lidc_agent.protocol.gossip import Capacity, Profile
from lidc_agent.trust.certificate import DAY_S
from tests.orgs import NOW, make_org


@pytest.fixture
def orgs(tmp_path):
    """A view of a's, in which b and c are members, and the credentials of a, b, c and a stranger."""
    a, b, c, stranger = (make_org(tmp_path, name).credential("agent") for name in ("a", "b", "c", "stranger"))
    view = View(a.principal, Host())
    view.accept_all([introduce(a, b.principal.org, NOW), introduce(b, c.principal.org, NOW)], NOW)
    return view, b, c, stranger


def test_announcements_are_ordered_by_boot_and_sequence_so_a_replay_is_no_news(orgs):
    view, b, _, _ = orgs
    old, new = announce(b, Profile(("old:1",)), (1, 99)), announce(b, Profile(("new:1",)), (2, 1))
    assert [bool(view.accept(wire, NOW)) for wire in (old, new, old, new)] == [True, True, False, False]
    assert view.clusters[b.principal].profile.addresses == ("new:1",)


def test_no_altered_byte_of_an_announcement_gets_it_accepted(orgs):
    view, b, _, _ = orgs
    wire = announce(b, Profile(("b:1",)), (1, 1))
    altered = [wire[:at] + bytes([wire[at] ^ 1]) + wire[at + 1 :] for at in range(len(wire))]
    assert view.accept_all(altered, NOW) == []
    assert view.accept(wire, NOW)


def test_a_member_cannot_announce_as_another_cluster(orgs):
    view, b, c, _ = orgs
    honest, own = (parse_data(announce(by, Profile(("evil:1",)), (9, 9))) for by in (b, c))
    for content in (honest.content, own.content):
        with pytest.raises(LidcError, match=r"may not sign|not signed by"):
            view.accept(make_data(honest.name, content, c).wire, NOW)
    assert not view.clusters


def test_a_user_cannot_announce_for_its_cluster(orgs, tmp_path):
    view, b, _, _ = orgs
    user = make_org(tmp_path, "b").credential("user")
    forged = make_data(
        parse_data(announce(b, Profile(), (1, 1))).name,
        parse_data(announce(user, Profile(), (1, 1))).content,
        user,
    )
    with pytest.raises(LidcError, match="may not sign"):
        view.accept(forged.wire, NOW)


def test_a_stranger_can_neither_announce_nor_introduce_itself(orgs):
    view, _, _, stranger = orgs
    for wire in (announce(stranger, Profile(), (1, 1)), introduce(stranger, stranger.principal.org, NOW)):
        with pytest.raises(LidcError, match="not a member"):
            view.accept(wire, NOW)


def test_an_announcement_needs_a_valid_certificate_but_an_introduction_outlives_its_signers(orgs):
    view, b, _, stranger = orgs
    later = NOW + 400 * DAY_S
    with pytest.raises(LidcError, match="the clock here says 2031"):
        view.accept(announce(b, Profile(), (1, 1)), later)
    assert view.accept(introduce(b, stranger.principal.org, NOW), later)


def test_a_reservation_or_any_other_signed_object_is_no_announcement(orgs):
    view, b, _, _ = orgs
    view.accept(announce(b, Profile(), (1, 1)), NOW)
    capacity = parse_data(announce(b, Capacity(), (1, 2)))
    renamed = b.principal.prefix + names.generic("reservation") + capacity.name[-2:]
    assert view.accept_all([make_data(renamed, capacity.content, b).wire], NOW) == []


def test_views_with_the_same_records_have_the_same_summary(orgs):
    view, b, c, _ = orgs
    other = View(view.me, Host())
    other.accept_all([record.wire for record in view.records.values()], NOW)
    wires = [announce(b, Profile(), (1, 1)), announce(c, Profile(), (1, 1)), announce(b, Profile(), (1, 2))]
    view.accept_all(wires, NOW)
    assert view.summary != other.summary
    other.accept_all(reversed(wires), NOW)
    assert view.summary == other.summary


@pytest.mark.parametrize(("helpers_say", "dead_at"), [(False, 3), (None, 8), (True, 15)])
def test_silence_is_death_soon_only_if_helpers_confirm_it(helpers_say, dead_at):
    liveness = Liveness()
    liveness.answered(0, 12)
    liveness.answered(0, 30)
    for now in range(1, dead_at + 1):
        liveness.missed(now - 1, now, helpers=3)
        assert (liveness.state, liveness.rtt_ms) == ("dead" if now == dead_at else "suspect", 12)
        if helpers_say is not None:
            liveness.checked(now, helpers_say)


def test_hearsay_yields_to_our_own_probes():
    liveness = Liveness()
    liveness.answered(10)
    liveness.heard(10.5, alive=False)
    assert liveness.state == "alive"
    liveness.missed(11, 12, helpers=0)
    liveness.heard(12, alive=True)
    assert (liveness.state, liveness.silent_since) == ("suspect", 11)


def test_an_absence_needs_the_subjects_own_signature_and_ends_with_its_next_announcement(orgs):
    view, b, c, _ = orgs
    view.accept_all([announce(by, Profile(), (1, 1)) for by in (b, c)], NOW)
    real = parse_data(announce(b, Capacity(), (9, 9)))
    assert view.accept_all([report_absence(c, Record(make_data(real.name, real.content, c).wire))], NOW) == []
    absence = report_absence(c, view.accept(announce(b, Capacity(), (1, 2)), NOW))
    assert (bool(view.accept(absence, NOW)), view.is_absent(b.principal)) == (True, True)
    view.accept_all([announce(b, Capacity(), (1, 3)), absence], NOW)
    assert not view.is_absent(b.principal)


def test_a_lone_helper_must_fail_twice():
    liveness, states = Liveness(), []
    for sent_at in (0, 1.3):
        liveness.missed(sent_at, sent_at + 1.2, helpers=1)
    for sent_at in (2.6, 3.9):
        liveness.checked(sent_at, reached=False)
        liveness.missed(sent_at, sent_at + 1.2, helpers=1)
        states.append(liveness.state)
    assert states == ["suspect", "dead"]
