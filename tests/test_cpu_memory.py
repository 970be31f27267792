import torch

from stkernels.kernels.cpp.memory import SMALLEST_BLOCK, BlockCache

SIZE = 4 * SMALLEST_BLOCK


def test_a_block_is_reused_only_when_its_last_view_is_gone():
    cache = BlockCache()
    view = cache.lend([4, SIZE // 4]).fill_(1)[0].detach()
    address = view.data_ptr()
    other = cache.lend([SIZE]).fill_(2)
    assert other.data_ptr() != address
    assert (view == 1).all()
    del view
    assert cache.lend([SIZE - 5]).data_ptr() == address


def test_changing_sizes_do_not_pile_up():
    cache = BlockCache()
    for factor in range(1, 12):
        assert cache.lend([factor * SIZE]).dtype == torch.float32
    cache._collect()
    assert sum(map(len, cache._idle)) <= 1.25 * 11 * SIZE
    cache.clear()
    assert not cache._idle
