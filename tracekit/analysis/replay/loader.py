"""A DataLoader's workers are in no trace, but a loop that waits for them shows their pace."""

import numpy as np

from tracekit.analysis.attribution import Attribution
from tracekit.analysis.replay.links import NO_LINKS, Links, Reason, links
from tracekit.analysis.replay.points import Points
from tracekit.trace.kinds import DATA_LOADER_PREFIX

# Receiving a batch that is ready takes less than this, and less than this share of a round.
_RECEIVING_NS = 5_000_000
_WAITING_SHARE = 0.1
# Workers that deliver together make the loop wait once a round. Waits further apart than this many
# batches are those of a new epoch.
_MOST_WORKERS = 32


def loader_links(events: Attribution, points: Points) -> Links:
    """Each batch that was waited for comes as long after the one before as it did."""
    trace, host = events.trace, events.trace.host
    calls = np.flatnonzero(
        events.starting(f"{DATA_LOADER_PREFIX}#_MultiProcessing") & ~host.detached
    )
    if not len(calls):
        return NO_LINKS
    # Tensors that come from workers are rebuilt inside the call, or else pinned by another thread.
    if not trace.named(trace.device, starting="Memcpy HtoD (Pinned").any():
        calls = calls[host.last[calls] > calls]
    piece = points.enter[calls] + 1
    wait = points.time[piece] - points.time[piece - 1]
    waited = np.flatnonzero(wait > _RECEIVING_NS)
    earlier, later = waited[:-1], waited[1:]
    paced = wait[later] > _WAITING_SHARE * (points.time[piece[later]] - points.time[piece[earlier]])
    paced &= later - earlier <= _MOST_WORKERS
    paced &= host.track[calls[earlier]] == host.track[calls[later]]
    return links(Reason.LOADER, piece[earlier[paced]], piece[later[paced]], inferred=True)
