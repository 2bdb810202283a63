"""What people type: on the command line, and in a deployment's settings."""

import contextlib
import math
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

import ray_pg_resize as rpg
from ray_pg_resize.cli import parsing
from ray_pg_resize.serve import settings as serve_settings
from ray_pg_resize.serve.settings import Settings
from ray_pg_resize.text import printable, ranges


@pytest.mark.parametrize(
    ("parse", "text", "meaning"),
    [
        (parsing.bundle, "CPU=2,GPU=0.5", {"CPU": 2, "GPU": 0.5}),
        (parsing.bundle, " CPU = 2 , memory=1.5 GiB,", {"CPU": 2, "memory": 1.5 * 2**30}),
        (parsing.bundle, "memory=4gb", {"memory": 4e9}),
        (
            parsing.bundle,
            '{"memory": "512Mi", "node:10.0.0.1": 1e-2}',
            {"memory": 2**29, "node:10.0.0.1": 0.01},
        ),
        (parsing.selector, "zone=!in(a,b),gpu=A100", {"zone": "!in(a,b)", "gpu": "A100"}),
        (parsing.indexes, "0,2-4", [0, 2, 3, 4]),
        (parsing.duration, "1.5M", 90),
        (parsing.duration, "INF", math.inf),
    ],
)
def test_it_reads(parse, text, meaning):
    assert parse(text) == meaning


@pytest.mark.parametrize(
    ("parse", "text", "why"),
    [
        (parsing.bundle, "CPU", "has no '='"),
        (parsing.bundle, "CPU=1,5", "'5' has no '='"),
        (parsing.bundle, "CPU=-1", "zero or more"),
        (parsing.bundle, "CPU=0", "must reserve something"),
        (parsing.bundle, "CPU=2G", "must be a number"),
        (parsing.bundle, "memory=4 gigs", "such as 512MiB"),
        (parsing.bundle, '{"CPU": 1, "CPU": 2}', "'CPU' twice"),
        (parsing.bundle, '{"CPU": true}', "must be a number"),
        (parsing.bundle, "{CPU: 1}", "not valid JSON"),
        (parsing.indexes, "5-2", "a range such as"),
        (parsing.indexes, "0-99999999999", "a range such as"),
        (parsing.duration, "-1", "a time such as"),
    ],
)
def test_it_refuses(parse, text, why):
    with pytest.raises(ValueError, match=why):
        parse(text)


@given(st.text() | st.text('{}[]":,=()-.0123eGiBCPUmemory '))
def test_any_text_is_read_or_refused_and_prints_harmlessly(text):
    for parse in (parsing.bundle, parsing.selector, parsing.indexes, parsing.duration):
        with contextlib.suppress(ValueError):
            parse(text)
    assert printable(text).isprintable()


@given(st.sets(st.integers(0, 50)).map(sorted))
def test_printed_ranges_read_back(indexes):
    assert parsing.indexes(ranges(indexes)) == indexes


@pytest.mark.parametrize(
    ("variables", "meaning"),
    [
        ({"OTHER": "1", "RAY_PG_RESIZE_PORT": "1"}, None),
        ({"RAY_PG_RESIZE_HEADROOM": " 2\r"}, Settings("PACK", 2)),
        ({"ray_pg_resize_strategy": "Strict-Spread"}, Settings("STRICT_SPREAD")),
        ({"RAY_PG_RESIZE_GROUP": "LLM.v2"}, Settings(group="llm.v2")),
    ],
)
def test_serve_settings_read_the_same_in_any_case(variables, meaning):
    assert serve_settings.read(variables) == meaning


@pytest.mark.parametrize(
    ("variables", "why"),
    [
        ({"RAY_PG_RESIZE_STRATEGY": ""}, "one of PACK, SPREAD, STRICT_PACK, STRICT_SPREAD"),
        ({"RAY_PG_RESIZE_HEADROOM": "-1"}, "whole number from 0 to 10000"),
        ({"RAY_PG_RESIZE_HEADROOM": "1.5"}, "whole number"),
        ({"RAY_PG_RESIZE_GROUP": "a/b"}, "letters, digits"),
        ({"RAY_PG_RESIZE_HEADROM": "1"}, "Did you mean RAY_PG_RESIZE_HEADROOM"),
        ({"RAY_PG_RESIZE_GROUP": "a", "ray_pg_resize_group": "b"}, "set twice"),
    ],
)
def test_a_wrong_serve_setting_names_what_is_allowed(variables, why):
    with pytest.raises(ValueError, match=why):
        serve_settings.read(variables)


@pytest.mark.parametrize("name", [name for name in rpg.__all__ if name.endswith("Error")])
def test_errors_survive_pickling(name):
    copy = pickle.loads(pickle.dumps(getattr(rpg, name)("why")))
    assert (type(copy), str(copy)) == (getattr(rpg, name), "why")
    assert isinstance(copy, rpg.ResizeError)
