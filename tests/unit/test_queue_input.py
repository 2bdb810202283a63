"""What people write about queues is read as they meant it, or refused with its place."""

import math

import pytest

from ray_pg_resize.cli import queue_file
from ray_pg_resize.client import queue_settings

CLEAN = "a:\n  guarantee: {GPU: 4, memory: 1024}\n  max_notice_s: 60\nb: {}\n"


def read(tmp_path, text, encoding="utf-8"):
    (path := tmp_path / "queues.yaml").write_bytes(text.encode(encoding))
    return queue_file.read(path)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "a: {guarantee: {GPU: 4e0, memory: 1KiB}, max_notice_s: 1m}\nb:",
        '{"queues": {"a": {"guarantee": {"GPU": 4, "memory": 1024}, "max_notice_s": 60}, "b": {}}}',
    ],
)
def test_a_file_reads_like_a_clean_one(tmp_path, text):
    assert read(tmp_path, text) == read(tmp_path, CLEAN)


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("", r"For none, write \{\}"),
        ("a: [", "cannot be read as YAML.*line 1"),
        ("a: {}\nb: {}\na: {}", "a is repeated, on lines 1, 3"),
        ("a: {Limit: {GPU: 1}}", "Unknown key a.Limit. Did you mean limit?"),
        ("a: {limit: {gpu: 1}}", "a.limit names 'gpu'.*Did you mean 'GPU'"),
        ("a: {limit: {GPU: four}}", "In a.limit: 'GPU' is 'four'"),
        ("a: {limit: {GPU: yes}}", "a.limit.GPU must be a number"),
        ("a: {limit: 4}", "a.limit must be a dict"),
        ("a: {guarantee: {GPU: -1}}", "queue 'a': in its guarantee, resource 'GPU' is -1"),
        ("a: {guarantee: {GPU: 2}, limit: {GPU: 1}}", "above its limit of 1"),
        ("a: {weight: 0}", "its weight is 0"),
        ("a: {priority: 1.5}", "a.priority must be an int"),
        ("a: {max_notice_s: .nan}", "its max_notice_s is"),
        ("2024: {}", "A queue's name must be a string"),
        ('"a\\e": {}', "no control character"),
        ("a: &a [*a]", "too large"),
    ],
)
def test_a_mistake_is_refused_with_its_place(tmp_path, text, why):
    with pytest.raises((ValueError, TypeError), match=why):
        read(tmp_path, text)


def test_a_file_in_another_encoding_says_so(tmp_path):
    with pytest.raises(ValueError, match="not in UTF-8"):
        read(tmp_path, CLEAN, "utf-16")


def test_the_defaults_and_the_limits():
    plain, patient = queue_settings.messages({"a": {}, "b": {"max_notice_s": math.inf}})
    assert (plain.weight, plain.priority, plain.max_notice_s) == (1, 0, 300)
    assert patient.max_notice_s == math.inf
    with pytest.raises(ValueError, match="Too many queues"):
        queue_settings.messages({str(n): {} for n in range(5001)})
    with pytest.raises(ValueError, match="at most 16"):
        queue_settings.messages({str(n): {"limit": {f"r{n}": 1}} for n in range(17)})
