import random

from pointprime.ops.cpu.memory import allocate_array


def test_live_buffers_never_overlap_and_freed_memory_is_reused():
    rng = random.Random(0)
    live_views = {}
    megabytes_used = set()
    for index in range(300):
        # Only a view is kept, which must keep its buffer reserved.
        live_views[index] = allocate_array(rng.randrange(20_000, 200_000))[5:]
        live_views[index][:] = index
        megabytes_used.add(live_views[index].ctypes.data >> 20)
        if len(live_views) > 8:
            del live_views[rng.choice(list(live_views))]
        assert all((view == fill_value).all() for fill_value, view in live_views.items())
    assert len(megabytes_used) < 40  # of about 130 MB allocated in total
