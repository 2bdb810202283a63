"""Reads YAML and JSON as Serve does, and notes what the parsers drop without a word."""

from __future__ import annotations

import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import yaml
from yaml.composer import Composer

#: The keys and positions that lead to a value.
Place = tuple[Any, ...]

_MERGE = "tag:yaml.org,2002:merge"
_VERBATIM = _MERGE, "tag:yaml.org,2002:str", "tag:yaml.org,2002:value"
_MOST_KEYS = 2 << 20  # As many as 4 MiB can hold without merges.
_MOST_FOR_PYTHONS_PARSER = 256 << 10


@dataclass
class Document:
    config: Any = None
    #: A mapping, a key that it has more than once, and that key's lines if they are known.
    repeats: list[tuple[Place, Any, list[int]]] = field(default_factory=list)
    #: The top-level keys that hold nothing but anchors.
    templates: set[Any] = field(default_factory=set)
    #: The top-level keys with an anchor that is used under another.
    aliased: set[Any] = field(default_factory=set)
    #: JSON's numbers that YAML 1.1 reads as text, as they are written.
    exponents: list[str] = field(default_factory=list)


class _BoundedMerges(yaml.constructor.SafeConstructor):
    """Unlike an alias, a merge copies, so a small file can ask for any amount of work."""

    _keys = 0

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        super().flatten_mapping(node)
        self._keys += len(node.value)
        if self._keys > _MOST_KEYS:
            raise ValueError(f"its merges (<<) come to more than {_MOST_KEYS:,} keys.")


class _Loader(_BoundedMerges, yaml.SafeLoader):
    """Serve's own parser. libyaml's would pass some tabs that this refuses."""


class _QuickLoader(_BoundedMerges, Composer, yaml.resolver.Resolver):
    """libyaml's parser, but Python's composer, because deep nesting crashes the one in C."""

    def __init__(self, text: str) -> None:
        _BoundedMerges.__init__(self)
        Composer.__init__(self)
        yaml.resolver.Resolver.__init__(self)
        parser = getattr(yaml, "CSafeLoader", yaml.SafeLoader)(text)
        self.check_event, self.peek_event = parser.check_event, parser.peek_event
        self.get_event = parser.get_event


def _only_anchors(node: yaml.Node, anchored: set[yaml.Node], start: int) -> bool:
    if node in anchored:
        return bool(node.start_mark.index >= start)  # An earlier one is an alias here.
    if isinstance(node, yaml.ScalarNode) or not node.value:
        return False
    inner = (each for _, each in node.value) if isinstance(node, yaml.MappingNode) else node.value
    return all(_only_anchors(each, anchored, start) for each in inner)


def read_yaml(text: str) -> Document:
    """As ``serve deploy`` and ``serve run`` do."""
    loader: Any = (_Loader if len(text) <= _MOST_FOR_PYTHONS_PARSER else _QuickLoader)(text)
    anchors: dict[str, yaml.Node] = {}
    loader.anchors = anchors
    root = loader.get_single_node()
    anchored, document = set(anchors.values()), Document()
    first_seen: dict[yaml.Node, Place] = {}

    def visit(node: yaml.Node, place: Place) -> None:
        if node in first_seen:
            if first_seen[node][:1] != place[:1]:
                document.aliased.update(first_seen[node][:1])
            return
        if node in anchored:
            first_seen[node] = place
        if isinstance(node, yaml.SequenceNode):
            for position, each in enumerate(node.value):
                visit(each, (*place, position))
        elif isinstance(node, yaml.MappingNode):
            lines: dict[Any, list[int]] = defaultdict(list)
            for name, each in node.value:
                if not isinstance(name, yaml.ScalarNode):
                    continue  # The constructor refuses it.
                key = name.value if name.tag in _VERBATIM else loader.construct_object(name)
                lines[key].append(name.start_mark.line + 1)
                if not place and _only_anchors(each, anchored, name.start_mark.index):
                    document.templates.add(key)
                visit(each, (*place, key))
            document.repeats += [(place, key, at) for key, at in lines.items() if at[1:]]

    if root is not None:
        visit(root, ())  # First, because construction merges keys in among a mapping's own.
        document.config = loader.construct_document(root)
    return document


def _mappings(value: Any, place: Place) -> Iterator[tuple[Place, dict[str, Any]]]:
    if isinstance(value, dict):
        yield place, value
    for key, each in value.items() if isinstance(value, dict) else enumerate(value):
        if isinstance(each, dict | list):
            yield from _mappings(each, (*place, key))


def read_json(text: str) -> Document:
    """As the REST API does."""
    document, resolver = Document(), yaml.resolver.Resolver()
    # It keeps each mapping, so that no other gets its id.
    repeated: dict[int, tuple[dict[str, Any], Counter[str]]] = {}

    def mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        made = dict(pairs)
        if len(made) < len(pairs):
            repeated[id(made)] = made, Counter(key for key, _ in pairs)
        return made

    def number(written: str) -> float:
        if resolver.resolve(yaml.ScalarNode, written, (True, False)) == resolver.DEFAULT_SCALAR_TAG:
            document.exponents.append(written)
        return float(written)

    document.config = json.loads(text, object_pairs_hook=mapping, parse_float=number)
    for place, each in _mappings(document.config, ()) if repeated else ():
        if id(each) in repeated:
            document.repeats += [(place, k, []) for k, n in repeated[id(each)][1].items() if n > 1]
    return document


def written_size(value: Any, sizes: dict[int, float]) -> float:
    """The fewest characters that it would take without aliases. Infinite if it contains itself."""
    if not isinstance(value, dict | list | tuple | set):
        return 1 + (len(value) if isinstance(value, str | bytes) else 0)
    if id(value) not in sizes:
        sizes[id(value)] = math.inf
        inner = [*value, *value.values()] if isinstance(value, dict) else value
        sizes[id(value)] = 1.0 + sum(written_size(each, sizes) for each in inner)
    return sizes[id(value)]


def once_each(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in pairs:
        if name in found:
            raise ValueError(f"it names {name[:80]!r} twice")
        found[name] = value
    return found
