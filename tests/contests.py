"""Races for room on a full cluster. Each takes a function that makes a group, and says if it won.

The tests run each once, and the benchmarks count the wins beside a native group's.
"""

import contextlib
import uuid

from tests.support import *


class Contest(contextlib.ExitStack):
    """Has a resource of its own, and takes away the nodes, groups and tasks that it adds."""

    def __init__(self, cluster):
        super().__init__()
        self.cluster, self.name = cluster, f"prize-{uuid.uuid4().hex[:8]}"
        self.prize, self.nodes = {self.name: 1}, []
        self.callback(lambda: [self.kill(node) for node in list(self.nodes)])

    def add_node(self, count):
        self.nodes.append(self.cluster.add_node(resources={self.name: count}))
        return self.nodes[-1]

    def kill(self, node):
        self.nodes.remove(node)
        self.cluster.kill_node(node)

    def group(self, make, count, **options):
        group = make([self.prize] * count, **options)
        self.callback(ray.util.remove_placement_group, group)
        return group

    def waiting(self):
        """The native groups that the autoscaler is told of, each as its number of bundles."""
        return sorted(len(gang) for gang in demand() if self.name in gang[0])

    def queue_tasks(self, count, size=1):
        task = call.options(num_cpus=0, resources={self.name: size}, max_retries=0)
        tasks = [task.remote(time.sleep, 600) for _ in range(count)]
        self.callback(lambda: [cancel_native(each, force=True) for each in tasks])
        until(lambda: any(self.name in each for each in task_demand()))

    def stand_in_line(self, count):
        """Waits until so many carriers do."""
        until_equal(lambda: len(natives(ids.CARRIER, state="PENDING")), count)

    def wins(self, group):
        """Once the room has gone to someone."""
        until(lambda: ray.cluster_resources().get(self.name) and not free(self.name))
        return group.wait(3)


def against_queued_tasks(cluster, make, count=1, offers=1, **options):
    with Contest(cluster) as contest:
        group = contest.group(make, count, **options)
        until(contest.waiting)
        # Each wants a whole node. Ray can put a smaller one between any two groups that it places.
        contest.queue_tasks(5, size=count)
        for _ in range(offers):
            contest.add_node(count)
            if contest.wins(group):
                return True
        return False


def after_losing_a_node(cluster, make):
    with Contest(cluster) as contest:
        node, group = contest.add_node(1), contest.group(make, 1)
        assert group.wait(30)
        rival = contest.group(ray.util.placement_group, 1)
        until_equal(contest.waiting, [1])
        contest.kill(node)
        until_equal(contest.waiting, [1, 1])
        # Until Ray has tried the rival again, its turn may come first, even against a native group.
        table = ray.util.placement_group_table
        until_equal(lambda: table(rival)["stats"]["scheduling_state"], "INFEASIBLE")
        contest.add_node(1)
        until(lambda: group.wait(0.1) or rival.wait(0.1))
        return not rival.wait(0.1)


def beside_a_crowd(cluster, make):
    """Whether the autoscaler sees three groups that wait beside 1,200 bundles, and all of those."""
    with Contest(cluster) as crowd, Contest(cluster) as others:
        if make is rpg.placement_group:
            crowd.group(make, 0).resize(1200, crowd.prize)
        else:
            crowd.group(make, 1200)
        until_equal(lambda: sum(crowd.waiting()), 1200)
        for _ in range(3):
            others.group(ray.util.placement_group, 1)
        until(others.waiting)
        return others.waiting() == [1, 1, 1] and len(crowd.waiting()) < 120


def moving_past_a_rival(cluster, make):
    with Contest(cluster) as contest:
        contest.add_node(2)
        source = contest.group(make, 2)
        assert source.wait(30)
        contest.queue_tasks(1)
        if make is rpg.placement_group:
            target = contest.group(make, 0)
            source.transfer_bundles([0, 1], to=target)
        else:
            target = contest.group(make, 2)
            ray.util.remove_placement_group(source)
        return target.wait(3)


def keeping_a_node_whole(cluster, make):
    """On a cluster that has two nodes with 4 of "card" each."""
    with Contest(cluster) as contest:
        until_equal(lambda: free("card"), 8)
        contest.prize = {"card": 1}
        assert all(contest.group(make, 1).wait(30) for _ in range(2))
        contest.prize = {"card": 4}
        return contest.group(make, 1).wait(2)
