from pdserve_api.launch import CoreShare
from pdserve_worker.system.cores import Cores


def test_a_busy_worker_borrows_the_cores_of_idle_ones(tmp_path):
    (board := tmp_path / "board").write_bytes(bytes(3))
    first, second, third = (Cores(4, CoreShare(board=str(board), index=index)) for index in range(3))
    assert first.claim() == 4
    assert (second.claim(), first.claim()) == (2, 2)
    assert third.claim() == 1
    second.release(), third.release()
    assert first.claim() == 4


def test_a_worker_on_its_own_has_every_core():
    assert Cores(4, None).claim() == 4
