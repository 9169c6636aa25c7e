from pathlib import Path

from perfadvisor.testing import check_plugin


def test_it_keeps_the_contract():
    outcomes = check_plugin(Path(__file__).parents[1] / "perfadvisor_my_idea.py")
    assert set(outcomes.values()) == {"passed"}
