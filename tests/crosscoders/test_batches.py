from itertools import islice

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from crosscoders.batches import StreamedRows, open_rows

CPU = torch.device("cpu")


def numbered(rows):
    """Row n holds n at one checkpoint and −n at the other."""
    return torch.arange(rows).float()[:, None, None] * torch.tensor([[1.0], [-1.0]])


class Loader:
    """Can be read again but not indexed, and hands out one tensor that it keeps overwriting."""

    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        reused = torch.empty(0)
        return (reused.resize_as_(batch).copy_(batch) for batch in self.batches)


@given(
    form=st.sampled_from([None, list, Loader]),
    shard=st.integers(1, 60),
    size=st.integers(1, 130),
    buffer_rows=st.sampled_from([10, 37, 1000]),
)
def test_each_training_row_comes_once_an_epoch(form, shard, size, buffer_rows):
    x = numbered(103)
    rows = open_rows(form(x.split(shard)) if form else x, 0.2, 0, buffer_rows * x[0].nbytes)
    held = rows.held_out()[:, 0, 0].tolist()
    training = sorted(set(range(103)) - set(held))
    batches = [*islice(rows.batches(size, 0, CPU), 3 * 103 // size + 1)]
    assert {len(batch) for batch in batches} == {size}
    seen = torch.cat(batches)[..., 0]
    assert torch.equal(seen[:, 0], -seen[:, 1])
    epochs = seen[: 3 * len(training), 0].view(3, -1)
    assert all(sorted(epoch.tolist()) == training for epoch in epochs)
    assert not torch.equal(epochs[1], epochs[2])
    assert torch.equal(x, numbered(103))


def test_sorted_shards_are_well_shuffled_by_a_small_buffer():
    x = numbered(20_000)
    rows = open_rows(x.split(100), 0.0, 0, x.nbytes // 10)
    assert isinstance(rows, StreamedRows) and len(rows.x) == 2000
    batches = torch.stack([*islice(rows.batches(200, 0, CPU), 100)])[..., 0, 0]
    assert batches.std(1).min() > 0.6 * x[:, 0].std()
    assert min(len((batch // 100).unique()) for batch in batches) >= 15


def test_an_iterator_that_runs_out_is_reported():
    x = numbered(100)
    rows = open_rows(iter(x.split(10)), 0.0, 0, x.nbytes // 5)
    with pytest.warns(UserWarning, match="used up"):
        seen = torch.cat([*islice(rows.batches(10, 0, CPU), 15)])
    assert sorted(seen[:100, 0, 0].tolist()) == [*range(100)] and len(seen) == 150
