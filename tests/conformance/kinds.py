"""Each test here runs twice: on Ray as it is, and under install(). It uses nothing else of ours."""

import pytest
import ray

import ray_pg_resize as rpg
from tests.support import remove_everything


@pytest.fixture(params=["native", "resizable"], autouse=True)
def kind(request):
    if request.param == "resizable":
        rpg.install()
    yield request.param
    rpg.uninstall()
    if ray.is_initialized():
        remove_everything()


def variables_for(kind):
    """For another process."""
    return {"RAY_PG_RESIZE_INSTALL": str(int(kind == "resizable"))}


def ready(bundles, **options):
    pg = ray.util.placement_group(bundles, **options)
    assert pg.wait(30)
    return pg


def table(pg):
    return ray.util.placement_group_table(pg)
