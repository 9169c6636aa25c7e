import itertools

import pytest
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from perfadvisor.worker.torch_compat import emptying_loader_queues


def test_a_queue_is_emptied_once_and_then_filled_again():
    asked = []
    sampler = ([asked.append(index) or index] for index in range(100))
    batches = iter(DataLoader(range(100), batch_sampler=sampler, num_workers=2))
    ahead = []
    with emptying_loader_queues():
        for index in range(6):
            assert next(batches) == index
            ahead.append(len(asked) - index - 1)
    assert ahead == [3, 2, 1, 4, 4, 4]


@pytest.mark.parametrize("persistent", [False, True])
def test_no_batch_is_lost_wherever_it_begins_and_ends(persistent):
    loader = DataLoader(range(6), num_workers=2, persistent_workers=persistent)
    for before, during in ((1, 2), (1, 7), (5, 6)):
        batches = itertools.chain(itertools.islice(loader, 2), _later(loader), _later(loader))
        seen = list(itertools.islice(batches, before))
        with emptying_loader_queues():
            seen += itertools.islice(batches, during)
        assert [*seen, *batches] == [0, 1, *range(6), *range(6)]


def _later(loader):
    yield from loader


class UnevenShards(IterableDataset):
    def __iter__(self):
        return iter(range(2 if get_worker_info().id else 9))


def test_a_stream_goes_on_when_one_of_its_shards_ends():
    batches = iter(DataLoader(UnevenShards(), num_workers=2))
    seen = list(itertools.islice(batches, 2))
    with emptying_loader_queues():
        assert len([*seen, *batches]) == 11
