"""Simulated time, for the worlds around the broker's ledgers."""

import heapq
import itertools


class Clock:
    def __init__(self):
        self.now, self.events, self.order = 0.0, [], itertools.count()

    def at(self, delay_s, action, *args):
        heapq.heappush(self.events, (self.now + delay_s, next(self.order), action, args))

    def run(self, seconds):
        end = self.now + seconds
        while self.events and self.events[0][0] <= end:
            self.now, _, action, args = heapq.heappop(self.events)
            action(*args)
        self.now = end
