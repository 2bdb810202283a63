# cython: language_level = 3
"""A task that this process has outstanding in a bundle.

Ray calls it when the task ends, on a thread that has no Python state. The first Python frame there
maps and unmaps a stack, which costs a tenth of a whole no-op task. Compiled, the usual end has none.
"""


cdef class Task:
    cdef readonly object group, index, generation, need
    cdef readonly list refs
    cdef object outstanding, finished, on_end

    def __init__(
        self, group, index, generation, need, list refs, outstanding, finished, on_end
    ):
        self.group, self.index, self.generation = group, index, generation
        self.need, self.refs = need, refs
        self.outstanding, self.finished, self.on_end = outstanding, finished, on_end

    def __call__(self, _):
        # This must not call back into Ray.
        refs, self.refs = self.refs, []
        self.outstanding.pop(self, None)
        if self.need is not None:
            if self.group.view.release(self.index, self.need) or self.group.listeners:
                self.group.announce_room()
        for ref in refs:
            self.finished.append((ref.binary(), self.group, self.index, self.generation))
        if self.on_end is not None:
            self.on_end(None)
