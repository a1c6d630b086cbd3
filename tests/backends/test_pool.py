"""The pool of host buffers."""

from concurrent.futures import ThreadPoolExecutor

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


def test_arrays_of_nearly_one_size_share_a_buffer():
    pool = BufferPool(limit=1 << 20)
    address = pool.empty((20_000,), "float64").ctypes.data
    longer = pool.empty((20_400,), "float64")
    longer[...] = 1
    assert (longer.ctypes.data, longer.sum()) == (address, 20_400)


def test_the_size_that_has_gone_unused_for_longest_is_freed_first():
    pool = BufferPool(limit=1 << 20)
    for size in (400_000, 300_000, 400_000, 500_000):
        pool.empty((size,), "uint8").fill(1)
    assert [pool.empty((size,), "uint8")[0] for size in (400_000, 300_000)] == [1, 0]  # fresh pages are zeros


def test_threads_never_share_a_buffer():
    pool = BufferPool(limit=1 << 20)

    def is_alone(mark):
        arrays = [pool.empty((140_000 + mark % 3 * 50_000,), "uint8") for _ in range(3)]
        for i, array in enumerate(arrays):
            array.fill(3 * mark + i)
        return all((array == 3 * mark + i).all() for i, array in enumerate(arrays))

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(is_alone, list(range(80)) * 3))
    pool.clear()
    assert not pool._lent and not pool._idle_bytes
