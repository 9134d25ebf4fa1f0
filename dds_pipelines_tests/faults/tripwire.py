"""Finds the moment for a fault: the n-th message that passes between a command and its peers."""

import re
import threading
from collections import Counter
from functools import partial
from math import ceil
from typing import NamedTuple

from dds_pipelines.core.waiting import in_background

# Most messages only ask. Those that change something get more than their share of the faults.
SORTS = {
    "message": re.compile(b""),
    "write": re.compile(rb"\b(INSERT|UPDATE|DELETE|COPY|CREATE|ALTER|TRUNCATE|PUT|POST) "),
    "commit": re.compile(rb"\bCOMMIT\0"),
}


class Moment(NamedTuple):
    """Requests and their answers count alike."""

    peer: str
    sort: str
    number: int


class Message:
    """Held up on its way until it is released, or the fault has ended."""

    def __init__(self, link, data, sink):
        self.link, self.data, self.sink = link, data, sink
        self.released = threading.Event()
        side = "the request" if sink is link.server else "the answer to"
        self.text = f"{side} {re.sub(rb'[^!-~]+', b' ', link.last_request[:400]).decode()}"

    def pass_on(self, share):
        """Let only its beginning through."""
        head = int(len(self.data) * share)
        self.sink.sendall(self.data[:head])
        self.data = self.data[head:]


class Tripwire:
    """Counts the messages, and calls `fault` with the one that passes at the moment."""

    def __init__(self, relays, moment=None, fault=None):
        self.counts, self.message = Counter(), None
        self._relays, self._moment, self._fault = relays, moment, fault
        self._lock, self._striking = threading.Lock(), None
        for peer, relay in relays.items():
            relay.tap = partial(self._tap, peer)

    def finish(self):
        """Wait for the fault to end, and say whether it has struck."""
        with self._lock:
            self._moment = None
        return bool(self._striking and self._striking.result())

    def choose(self, random):
        """A moment among those that it has seen. The early ones only set things up."""
        peers = sorted({peer for peer, _ in self.counts})
        [peer] = random.choices(peers, [1 if peer == "source" else 2 for peer in peers])
        sort = random.choice([sort for sort in SORTS if self.counts[peer, sort]])
        return Moment(peer, sort, ceil(self.counts[peer, sort] * random.triangular(0, 1, 0.7)))

    def _tap(self, peer, link, data, sink):
        with self._lock:
            sorts = [sort for sort, words in SORTS.items() if words.search(link.last_request[:999])]
            self.counts.update((peer, sort) for sort in sorts)
            if self._moment not in [(peer, sort, self.counts[peer, sort]) for sort in sorts]:
                return data
            self._moment, self.message = None, Message(link, data, sink)
            self._striking = in_background(partial(self._fault, self.message))
        self._striking.add_done_callback(lambda _: self.message.released.set())
        self.message.released.wait()
        return self.message.data
