import pytest

import ray_pg_resize as rpg
from ray_pg_resize.local import local_cluster
from tests import support


@pytest.fixture(scope="module")
def cluster(request):
    """The module's NODES, shared by its tests. One 4-CPU node by default."""
    nodes = getattr(request.module, "NODES", [{"num_cpus": 4}])
    with local_cluster(*nodes, namespace="tests", log_to_driver=False) as local:
        yield local


@pytest.fixture
def clean(cluster):
    """Removes what the test made, and fails it if anything then stays reserved or pending."""
    yield cluster
    rpg.uninstall()
    support.remove_everything()
