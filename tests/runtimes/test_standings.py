import statistics
from types import SimpleNamespace

import pytest

from graphlathe.jobs import race
from graphlathe.jobs.entries import Entry
from graphlathe.report import Candidate
from graphlathe.timing.measure import latency
from graphlathe.timing.standings import behind, contenders


def test_a_change_in_the_machine_s_speed_does_not_pick_the_leader():
    # The machine slows to half during the third round, between the two turns.
    slower, faster = [11, 11, 11, 22, 22], [10, 10, 20, 20, 20]
    assert statistics.median(slower) < statistics.median(faster)
    assert behind([slower, faster]) == pytest.approx([1.1, 1])
    assert contenders([slower, faster]) == [1, 0]


def test_only_a_rival_that_may_be_faster_stays_in():
    leader = [10, 20, 10, 20, 10]
    beaten, tied, erratic = (
        [11, 22, 11, 22, 11],
        [10.01, 19.9, 10.01, 20.1, 10],
        [9, 25, 12, 25, 12],
    )
    assert contenders([beaten, tied, erratic, leader]) == [3, 2]


@pytest.mark.parametrize(("loses", "chosen"), [("", 0), ("a", 2), ("ac", 1), ("abc", 0)])
def test_a_winner_that_loses_at_another_size_gives_way(loses, chosen):
    field = [
        Entry(
            Candidate(runtime=name, graph="optimized", latency=latency([ms])),
            finished=SimpleNamespace(slower_elsewhere=name in loses and "1x8"),
        )
        for name, ms in zip("abc", (1, 3, 2), strict=True)
    ]
    assert race._first_that_never_loses(None, field[0], field)[0] is field[chosen]
    assert bool(field[0].candidate.failure) == bool(chosen)
