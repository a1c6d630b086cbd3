"""The pool of host buffers."""

from locograd._backends.pool import BufferPool


def test_a_buffer_is_reused_only_once_no_view_of_it_is_left():
    pool = BufferPool(limit=1 << 20)
    first = pool.empty((200, 100), "float64")
    address, view = first.ctypes.data, first.T[3:]
    del first
    second = pool.empty((200, 100), "float64")
    assert second.ctypes.data != address
    del view
    assert pool.empty((400, 100), "float32").ctypes.data == address


def test_the_pool_keeps_no_more_than_its_limit():
    pool = BufferPool(limit=1 << 20)
    arrays = [pool.empty((20_000 + i,), "float64") for i in range(50)]
    del arrays
    assert 0 < pool._idle_bytes <= 1 << 20
