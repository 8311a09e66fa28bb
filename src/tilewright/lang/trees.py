"""Nested tuples, lists and dicts as a flat list of leaves and a hashable skeleton."""

from collections.abc import Callable, Iterator
from typing import Any

LEAF = ...


def flatten(tree: Any, is_leaf: Callable[[Any], bool], leaves: list[Any]) -> Any:
    """Append the leaves, and return a skeleton that holds everything else."""
    if is_leaf(tree):
        leaves.append(tree)
        return LEAF
    if isinstance(tree, tuple | list):
        return type(tree), None, tuple([flatten(item, is_leaf, leaves) for item in tree])
    if isinstance(tree, dict):
        return dict, tuple(tree), tuple([flatten(item, is_leaf, leaves) for item in tree.values()])
    return type(tree), tree, None


def unflatten(skeleton: Any, leaves: Iterator[Any]) -> Any:
    if skeleton is LEAF:
        return next(leaves)
    kind, payload, children = skeleton
    if children is None:
        return payload
    items = [unflatten(child, leaves) for child in children]
    if kind is dict:
        return dict(zip(payload, items, strict=True))
    return kind(*items) if hasattr(kind, "_fields") else kind(items)


def replace(tree: Any, kind: type, function: Callable[[Any], Any]) -> Any:
    """The same tree with `function` applied to each leaf of one kind."""
    leaves: list[Any] = []
    skeleton = flatten(tree, lambda item: isinstance(item, kind), leaves)
    return unflatten(skeleton, map(function, leaves))
