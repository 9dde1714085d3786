"""One of two gloo processes: compares DTensors, and checks the reports against whole tensors'."""

import contextlib
import os
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

import tensormatch as tm

FACTS = "status", "count", "mismatched", "max_abs", "max_abs_index", "worst", "rel_l2", "where"


def facts(report):
    (entry,) = report.to_dict()["entries"]
    return {key: entry[key] for key in FACTS}


def spread(tensor, mesh, placement):
    if isinstance(placement, Partial):
        return DTensor.from_local(tensor * (2 if dist.get_rank() else -1), mesh, [placement])
    return tensor if placement is None else distribute_tensor(tensor, mesh, [placement])


def main(rank, store):
    wait = timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{store}", wait, world_size=2, rank=rank)
    mesh = init_device_mesh("cpu", (2,))
    DTensor.full_tensor = None  # Nothing may be gathered whole.

    for shape in [(7, 5), (1, 30)]:  # Uneven shards, and an empty one.
        expected = torch.arange(1.0, 1 + shape[0] * shape[1]).reshape(shape)
        actual = expected.clone()
        actual[-1, 3:] += 4
        wanted = facts(tm.compare(actual, expected))
        for actual_placement in (Shard(0), Shard(1), Replicate(), Partial()):
            for expected_placement in (Shard(0), Replicate(), None):
                reference = spread(expected, mesh, expected_placement)
                tm.assert_equal(spread(expected, mesh, actual_placement), reference)
                assert not tm.all_close(spread(actual, mesh, actual_placement), reference)
                assert (
                    facts(tm.compare(spread(actual, mesh, actual_placement), reference)) == wanted
                )

    sharded = spread(actual, mesh, Shard(1))
    assert facts(tm.compare(actual, spread(expected, mesh, Shard(1)))) == wanted
    tm.assert_equal(sharded, expected, mask=torch.arange(30) < 3)
    assert "shape" in tm.compare(sharded, expected.T).entries[0].problems

    grid = init_device_mesh("cpu", (1, 2))
    assert facts(tm.compare(distribute_tensor(actual, grid, [Shard(1)] * 2), expected)) == wanted

    # A replica that drifted on one rank alone fails on both.
    drifted = DTensor.from_local(actual if rank else expected, mesh, [Replicate()])
    with pytest.raises(tm.MismatchError) as caught:
        tm.assert_close(drifted, expected)
    assert facts(caught.value.report) == wanted

    ones = torch.ones(10)
    drifted = DTensor.from_local(
        ones + torch.tensor([[0.01] * 2 + [0] * 8, [9] + [0] * 9])[rank], mesh
    )
    assert not tm.all_close(drifted, ones, outliers=0.3, outlier_atol=0.1)

    # A plain tensor that differs on one rank does not put the ranks out of step.
    with pytest.raises(tm.MismatchError) if rank else contextlib.nullcontext():
        tm.assert_close({"step": rank, "w": sharded}, {"step": 0, "w": actual})

    # The cap on the default atol follows the whole tensor, and not each rank's shard.
    tiny = torch.tensor([1e-9, 1.0])
    tm.assert_close(spread(tiny.round(), mesh, Shard(0)), tiny)
    assert not tm.all_close(spread(tiny * 0, mesh, Shard(0)), tiny * 1e-6)

    # An embedding's partial output can be compared, and is still good for its owner afterward.
    table, ids = torch.arange(24.0).reshape(6, 4), torch.tensor([0, 5, 3])
    looked_up = torch.nn.functional.embedding(
        spread(ids, mesh, Replicate()), spread(table, mesh, Shard(0))
    )
    before = looked_up.to_local().clone()
    tm.assert_close(looked_up, table[ids])
    assert not tm.compare(looked_up, table[ids] + 1)
    assert torch.equal(looked_up.to_local(), before)
    assert torch.equal(looked_up.redistribute(placements=[Replicate()]).to_local(), table[ids])
    partial = spread(table, mesh, Partial())
    with CommDebugMode() as calls, pytest.raises(tm.MismatchError):
        tm.assert_close(partial, table + 1)
    reductions = [n for op, n in calls.get_comm_counts().items() if "reduce" in str(op)]
    assert reductions == [1]

    # Slices are judged across the ranks.
    exact = torch.randn(33, 40, generator=torch.Generator().manual_seed(0)).double()
    exact[0] *= 1000
    wrong = exact.bfloat16()
    wrong[30] *= 1.05
    wanted = tm.compare(wrong, exact, baseline=exact.bfloat16()).entries[0].margin
    for placement in (Shard(0), Shard(1), Replicate()):
        out, baseline = (spread(x, mesh, placement) for x in (wrong, exact.bfloat16()))
        assert tm.compare(out, exact, baseline=baseline).entries[0].margin == wanted

    # A large diagonal hides nothing, and its overflow is excused.
    exact[0] /= 1000
    exact.diagonal().mul_(60_000)
    wrong = exact.half()
    wrong[3, 20:] = 0
    for placement in (Shard(0), Replicate()):
        out, baseline = (spread(exact.half(), mesh, placement) for _ in range(2))
        for reference in (exact, spread(exact, mesh, Shard(1))):
            assert tm.compare(out, reference, baseline=baseline)
            failure = tm.compare(spread(wrong, mesh, placement), reference, baseline=baseline)
            assert failure.entries[0].margin.test == "slice"
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
    os._exit(0)  # In a normal exit, a thread of gloo that still holds a tensor aborts the process.
