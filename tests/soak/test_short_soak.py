import pytest

from tests.soak.fleet import Soak


@pytest.mark.timeout(400)
def test_a_short_soak(lab):
    soak = Soak(lab, sessions=300, seed=1)
    soak.run(limit_s=300, fault_every_s=1.5)
    outcomes, _ = soak.verify()
    assert outcomes["correct"] > 150 and outcomes["reported crash"] > 0
