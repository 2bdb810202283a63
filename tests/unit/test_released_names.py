"""Released processes pickle these by path. python/ray_pg_resize/worker says why they stay."""

import pickle
import pkgutil

import pytest

import ray_pg_resize as rpg
from ray_pg_resize.client.connection import NoAnswerError


@pytest.mark.parametrize(
    "path",
    [
        "bundle:Bundle",
        "bundle:BundleEvent",
        "bundle:BundleState",
        "bundle:Resized",
        "errors:GroupRemovedError",
        "errors:GroupSchedulingError",
        "errors:InvalidBundleIndexError",
        "errors:ResizeError",
        "errors:ServiceUnavailableError",
        "executor.executor:_call",
        "group:ResizablePlacementGroup",
        "protos:PORT_VARIABLE",
        "protos.records_pb2:Update",
        "protos.service_pb2:Birth",
        "serve:enable",
        "serve.errors:FailedDeployment",
        "serve.errors:InsufficientResources",
        "service.actor:ResizeService",
        "service.service:Service.wait_ready",
        "worker.client:NoAnswerError",
        "worker.hooks:arrive",
    ],
)
def test_the_path_still_leads_somewhere(path):
    assert pkgutil.resolve_name(f"ray_pg_resize.{path}")


def test_a_private_error_travels_as_the_public_one_that_every_release_has():
    copy = pickle.loads(pickle.dumps(NoAnswerError("why")))
    assert (type(copy), str(copy)) == (rpg.ServiceUnavailableError, "why")
