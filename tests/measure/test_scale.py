import pytest
from fake_worker import Target, World

from perfadvisor.measure.budget import Budget
from perfadvisor.measure.scale import measure_scaling
from perfadvisor.process.worker import WorkerFailed
from perfadvisor.results.training import Scaling


def scale(*targets, most_workers=99):
    def row(target):
        kind = "strong" if target.batch == 4 else "weak"
        return Scaling(
            kind=kind, ranks=target.ranks, batch_size=target.batch, is_scaling_result=True
        )

    with World(most_workers=most_workers).runner() as runner:
        planned = [(row(target), target) for target in targets]
        budget = Budget(0, strict=False)
        return measure_scaling(runner, row(Target()), planned, [], budget, lambda _: None)


@pytest.mark.parametrize("most_workers", [1, 2])
def test_efficiency_is_throughput_for_each_rank(most_workers):
    weak, strong = Target(4, seconds=0.125, batch=16), Target(2, seconds=0.08)
    rows, statuses = scale(weak, strong, most_workers=most_workers)
    assert [(row.kind, row.ranks) for row in rows] == [
        *(("weak", 1), ("weak", 4)),
        *(("strong", 1), ("strong", 2)),
    ]
    assert [row.speedup.value for row in rows] == pytest.approx([1, 3.2, 1, 1.25])
    assert [row.efficiency.value for row in rows] == pytest.approx([1, 0.8, 1, 0.625])
    assert len(statuses) == 4


def test_the_slowest_rank_is_the_one_that_the_others_wait_for():
    row = scale(Target(3, batch=12, lag=0.6))[0][1]
    assert (row.slowest_rank, row.slowest_rank_excess) == (2, pytest.approx(1.5))
    assert row.all_reduce_share == pytest.approx(0.4)


def test_a_count_that_fails_costs_only_its_row_unless_it_is_the_first():
    rows, _ = scale(Target(2, batch=8), Target(4, batch=16, fails=True))
    assert [row.note for row in rows] == [None, None, "failed: it crashed"]
    with pytest.raises(WorkerFailed):
        scale(Target(2, fails=True))
