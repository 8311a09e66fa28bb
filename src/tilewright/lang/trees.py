"""Nested tuples, lists, dicts and modules as a flat list of leaves and a hashable skeleton."""

from collections.abc import Callable, Iterator
from typing import Any

LEAF = ...


class Structure:
    """An object that is a tree of its attributes. Its Python numbers are settings, not leaves."""


def setting(value: Any) -> tuple[Any, Any, None]:
    """The skeleton of what is no leaf. 0.0 and -0.0 are equal, but may give other results."""
    return value.hex() if type(value) is float else type(value), value, None


def flatten(
    tree: Any,
    is_leaf: Callable[[Any], bool],
    leaves: list[Any],
    seen: list[int] | None = None,
    is_attribute: bool = False,
) -> Any:
    """Append the leaves, and return a skeleton that holds everything else."""
    if is_attribute and type(tree) is float:
        return setting(tree)
    if is_leaf(tree):
        leaves.append(tree)
        return LEAF
    seen = [] if seen is None else seen
    context = is_leaf, leaves, seen, is_attribute
    if isinstance(tree, tuple | list):
        return type(tree), None, tuple([flatten(item, *context) for item in tree])
    if isinstance(tree, dict):
        return dict, tuple(tree), tuple([flatten(item, *context) for item in tree.values()])
    if not isinstance(tree, Structure):
        return setting(tree)
    if id(tree) in seen:  # one that is shared stays so
        return Structure, seen.index(id(tree)), None
    seen.append(id(tree))
    children = [flatten(item, is_leaf, leaves, seen, True) for item in vars(tree).values()]
    return type(tree), tuple(vars(tree)), tuple(children)


def names(skeleton: Any, prefix: str = "") -> list[str]:
    """Each leaf's path, such as "blocks.0.weight"."""
    if skeleton is LEAF:
        return [prefix.removesuffix(".")]
    kind, keys, children = skeleton
    if children is None:
        return []
    pairs = zip(keys or getattr(kind, "_fields", range(len(children))), children, strict=True)
    return [name for key, child in pairs for name in names(child, f"{prefix}{key}.")]


def with_zeros(skeleton: Any) -> Any:
    """In place of Python's integers, except a module's, which are its settings."""
    if skeleton is LEAF:
        return LEAF
    kind, payload, children = skeleton
    if children is None:
        return setting(0) if kind is int else skeleton
    if issubclass(kind, Structure):
        return skeleton
    return kind, payload, tuple(map(with_zeros, children))


def unflatten(skeleton: Any, leaves: Iterator[Any], made: list[Any] | None = None) -> Any:
    if skeleton is LEAF:
        return next(leaves)
    (kind, payload, children), made = skeleton, [] if made is None else made
    if children is None:
        return made[payload] if kind is Structure else payload
    if is_structure := issubclass(kind, Structure):
        made.append(structure := object.__new__(kind))
    items = [unflatten(child, leaves, made) for child in children]
    if is_structure:
        vars(structure).update(zip(payload, items, strict=True))
        return structure
    if kind is dict:
        return dict(zip(payload, items, strict=True))
    return kind(*items) if hasattr(kind, "_fields") else kind(items)


def replace(tree: Any, kind: type | tuple[type, ...], function: Callable[[Any], Any]) -> Any:
    """The same tree with `function` applied to each leaf of one kind."""
    leaves: list[Any] = []
    skeleton = flatten(tree, lambda item: isinstance(item, kind), leaves)
    return unflatten(skeleton, map(function, leaves))
