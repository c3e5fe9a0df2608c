"""Selection of one robot's sections from a ROS parameter file, by the namespaces in their keys."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

from pt3_perception.core.errors import InputError

PARAMETERS_KEY = "ros__parameters"
_ANY_NAMESPACE = "/**"
_WILDCARD_PATTERNS = {"*": "/[^/]+", "**": "(/[^/]+)*"}


def select_sections(
    config: Mapping[str, object], namespace: str | None
) -> list[tuple[str, object]]:
    """The keys and sections that apply in `namespace`, in order.

    Raises InputError if `config` has no section for it or, if it is None, has several namespaces.
    """
    sections = list(_flatten_sections(config, ""))
    patterns = [_get_namespace_pattern(key, section) for key, section in sections]
    specific = {pattern for pattern in patterns if not pattern or pattern.strip("/*")}
    names = {pattern.removesuffix(_ANY_NAMESPACE) for pattern in specific}
    # A group such as /fleet/** is not a choice beside its member /fleet/truck1.
    choices = sorted(
        name or "/"
        for name in names
        if not any(
            _matches(pattern, other)
            for pattern in specific & {name, name + _ANY_NAMESPACE}
            for other in names - {name}
        )
    )
    if namespace is None and len(choices) > 1:
        raise InputError(
            f"there are sections for several namespaces: select one of {', '.join(choices)} with "
            "--namespace, or `namespace` in Python"
        )
    if namespace is None or choices == ["/"]:
        return sections
    selected = _normalize_namespace(namespace)
    if specific and not any(_matches(pattern, selected) for pattern in specific):
        raise InputError(f"there is no section for namespace={namespace}: use {', '.join(choices)}")
    return [
        section
        for section, pattern in zip(sections, patterns, strict=True)
        if _matches(pattern, selected)
    ]


def _flatten_sections(config: Mapping[str, object], prefix: str) -> Iterator[tuple[str, object]]:
    """ROS also takes a namespace as a key whose value holds the nodes' sections."""
    for key, section in config.items():
        name = f"{prefix}/{str(key).lstrip('/')}" if prefix else str(key)
        if (
            isinstance(section, Mapping)
            and PARAMETERS_KEY not in section
            and _has_parameters(section)
        ):
            yield from _flatten_sections(section, name)
        else:
            yield name, section


def _has_parameters(value: object) -> bool:
    return isinstance(value, Mapping) and (
        PARAMETERS_KEY in value or any(map(_has_parameters, value.values()))
    )


def _get_namespace_pattern(key: str, section: object) -> str:
    """Empty for the root namespace. A bare stage name with no `ros__parameters` applies to all."""
    if "/" not in key and not _has_parameters(section):
        return _ANY_NAMESPACE
    namespace, _, node = key.rpartition("/")
    return _normalize_namespace(key if node == "**" else namespace)


def _normalize_namespace(namespace: str) -> str:
    return "".join(f"/{token}" for token in namespace.split("/") if token)


def _matches(pattern: str, namespace: str) -> bool:
    tokens = pattern.split("/")[1:]
    regex = "".join(_WILDCARD_PATTERNS.get(token, f"/{re.escape(token)}") for token in tokens)
    return re.fullmatch(regex, namespace) is not None
