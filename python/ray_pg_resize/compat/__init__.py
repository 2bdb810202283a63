"""The only code that touches Ray's private names. tests/compat pins the behaviour it relies on."""

import contextlib
from collections.abc import Iterator

import ray

SUPPORTED = "2.59 to 2.61"


class UnsupportedRayError(ImportError):
    """This release of Ray lacks something that the package needs."""


@contextlib.contextmanager
def ray_names() -> Iterator[None]:
    """Turns a missing private name into an error that says which releases have it."""
    try:
        yield
    except UnsupportedRayError:
        raise
    except (ImportError, AttributeError) as missing:
        raise UnsupportedRayError(
            f"ray-pg-resize does not work with Ray {ray.__version__}, which lacks a name that it "
            f"uses ({missing}). It supports Ray {SUPPORTED}."
        ) from missing


def require(owner: object, *names: str) -> None:
    with ray_names():
        for name in names:
            getattr(owner, name)
