import pytest

from pointprime.comparison.significance import compute_gain


def test_the_verdict_follows_students_paired_interval():
    gain = compute_gain([42, 44, 49], [40, 41, 45], True)
    assert gain == {"gain": 3, "margin": pytest.approx(4.303 / 3**0.5, 1e-3), "verdict": "a gain"}
    assert compute_gain([41, 44, 50], [40, 41, 45], True)["verdict"] == "no measurable gain"
    assert compute_gain([40, 41, 45], [42, 44, 49], True)["verdict"] == "worse than scratch"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "difference, verdict", [(0, "no measurable gain"), (2, "a gain"), (-0.1, "worse than scratch")]
)
def test_constant_differences_have_a_margin_of_zero(difference, verdict):
    baseline = [0.7, 41.3, 90.1]
    gain = compute_gain([score + difference for score in baseline], baseline, True)
    assert gain == {"gain": pytest.approx(difference), "margin": 0, "verdict": verdict}
