"""The choice of how sums travel."""

from kilonet_workers.comm.gradients import Seat, obstacle_to_nccl


def test_nccl_is_used_when_each_rank_has_its_own_gpu():
    first, second, remote = Seat("a", "0000:01", True), Seat("a", "0000:02", True), Seat("b", "0000:01", True)
    assert obstacle_to_nccl([first, second, remote]) is None
    assert "share" in obstacle_to_nccl([first, second, first])
    assert "not installed" in obstacle_to_nccl([first, remote._replace(has_nccl=False)])
