"""Builds the traces of a job whose ranks meet in one all-reduce a step."""

from tests.build import AUTOGRAD, Builder

ELEMENTS, TRANSFER = 1_000_000, 2000


def rank_trace(
    rank, world_size, *, slow=None, also=None, delay=5000, on="device", skew=0, steps=(1, 2, 3)
):
    """Forward takes 3 ms and backward 6 ms on the device; the `slow` rank takes `delay` longer."""
    trace = Builder(10**9 + skew, distributedInfo={"rank": rank, "world_size": world_size})
    period = 12_000 + delay * (slow is not None)
    for index, number in enumerate(steps):
        t = index * period
        trace.step(number, t, period)
        lost = delay * (rank in (slow, also))
        if on == "host" and lost:
            trace.annotation("enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__", t, lost)
        start = t + lost * (on == "host")
        trace.op("aten::linear", start + 10, 50, sequence=index)
        trace.kernel("forward", start + 20, start + 100, 3000)
        trace.node("MmBackward0", start + 100, 200, index)
        trace.op("aten::mm", start + 110, 50, AUTOGRAD)
        trace.kernel(
            "backward", start + 120, start + 3100, 6000 + lost * (on == "device"), AUTOGRAD
        )
        trace.op("record_param_comms", start + 200, 50, AUTOGRAD)
        arrival, end = t + 9100 + lost + rank % 3, t + period - 2898 + TRANSFER
        args = {"Collective name": "allreduce", "In msg nelems": ELEMENTS, "dtype": "Float"}
        trace.kernel(
            "ncclDevKernel_AllReduce", start + 210, arrival, end - arrival, AUTOGRAD, 9, args
        )
    return trace


def write_job(folder, world_size, name="rank{}.json", ranks=None, skews=None, **options):
    for rank in ranks or range(world_size):
        skew = skews[rank] if skews else 0
        rank_trace(rank, world_size, skew=skew, **options).write(folder / name.format(rank))
    return folder
