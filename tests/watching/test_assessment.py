"""The sequential rule and fusion, on made-up scores."""

import math

import numpy as np
import pytest

from csi2q_jax.watching.assessment import Assessment, assess_evidence
from csi2q_jax.watching.evidence import ClaimTest
from csi2q_jax.watching.fusion import combine_tests, fuse_evidence

CONFIRMATION, ACCEPTANCE, IMPOSTOR_MEDIAN = -1.2, -1.0, -0.4


def make_evidence(margin, nearest="lamp", effective_count=100, has_weak_frames=False):
    accepted = nearest if margin <= ACCEPTANCE else "unknown"
    levels = [margin - x for x in (ACCEPTANCE, CONFIRMATION, IMPOSTOR_MEDIAN)]
    test = ClaimTest(
        margin, math.inf, accepted, nearest, margin <= CONFIRMATION, effective_count, *levels, -50
    )
    return combine_tests("lamp", 100, has_weak_frames, test)


def assess_margins(margins, assessment=None):
    assessments = [assessment or Assessment()]
    for margin in margins:
        assessments.append(assess_evidence(assessments[-1], "lamp", make_evidence(margin), 8))
    return assessments[1:]


def test_brief_excursion_of_a_long_stream_raises_no_alert():
    assessments = assess_margins([-1.5] * 500 + [0.4] * 4 + [-1.5])
    assert assessments[-1].alert_count == 0
    assert [x.verdict for x in assessments[-6:]] == ["genuine", *["unknown"] * 4, "genuine"]


def test_new_address_is_rejected_at_its_first_positive_margin():
    assert [x.verdict for x in assess_margins([-0.1, 0.01])] == ["unknown", "impostor"]


@pytest.mark.parametrize(("margin", "test_count"), [(3, 1), (1, 3), (0.11, 23)])
def test_persistent_margin_raises_an_alert_after_any_history(margin, test_count):
    assessments = assess_margins([margin] * 30, Assessment(usable_count=1e9))
    assert [x.verdict for x in assessments].index("impostor") + 1 == test_count
    assert [x.verdict == "impostor" for x in assessments] == [
        margin > x.alert_margin for x in assessments
    ]


def test_stationary_scores_that_often_exceed_1_raise_no_alert():
    margins = np.random.default_rng(0).normal(-0.8, 0.35, 12_500)
    assert (margins > 0).sum() > 100
    assert assess_margins([-1.5] * 10 + margins.tolist())[-1].alert_count == 0


def test_alert_that_only_holds_has_its_own_reason():
    reasons = [x.reason for x in assess_margins([2] + [-2] * 12)]
    assert reasons == ["mismatch", *["recent_alert"] * 11, "match"]


def test_sources_that_agree_accept_a_claim_that_none_accepts_alone():
    assert make_evidence(-0.9).window.accepted_device == "unknown"
    assert fuse_evidence("lamp", [make_evidence(-0.9)] * 3).window.accepted_device == "lamp"


def test_no_number_of_sources_accepts_the_median_unknown_device():
    fused = fuse_evidence("lamp", [make_evidence(IMPOSTOR_MEDIAN - 0.1)] * 100)
    assert fused.window.accepted_device == "unknown"


def test_one_source_rejects_a_claim_that_the_others_accept():
    fused = fuse_evidence("lamp", [*[make_evidence(-2)] * 7, make_evidence(1.5, "phone")])
    assert fused.margin > 0 and fused.suspects.nearest_device == "phone"


def test_slight_dissent_is_overruled():
    assert fuse_evidence("lamp", [make_evidence(x) for x in (-2, -2, 0.2)]).margin < 0


def test_weak_source_neither_rejects_nor_prevents_a_match():
    weak = make_evidence(3, effective_count=2, has_weak_frames=True)
    fused = fuse_evidence("lamp", [weak, make_evidence(-2)])
    assert assess_evidence(Assessment(), "lamp", fused, 8).verdict == "genuine"


def test_unenrolled_address_is_not_recognized_if_sources_disagree():
    parts = [make_evidence(-2, "lamp"), make_evidence(-2, "phone")]
    reasons = [
        assess_evidence(Assessment(), "unknown", fuse_evidence("unknown", x), 8).reason
        for x in (parts, parts[:1] * 2)
    ]
    assert reasons == ["not_enrolled", "recognized"]
