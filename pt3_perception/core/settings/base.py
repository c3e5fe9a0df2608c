"""The base class of settings, and their validation."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePath
from typing import TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic.fields import FieldInfo

from pt3_perception.core.errors import InputError


class Settings(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True
    )


SettingsT = TypeVar("SettingsT", bound=Settings)


def get_field_bounds(field: FieldInfo) -> dict[str, float]:
    """Return a setting's numeric bounds, under the keys `gt`, `ge` and `le`."""
    bounds = (
        (key, getattr(constraint, key, None))
        for constraint in field.metadata
        for key in ("gt", "ge", "le")
    )
    return {key: value for key, value in bounds if value is not None}


def make_unknown_setting_error(name: str, known_names: Iterable[str]) -> InputError:
    matches = difflib.get_close_matches(name, list(known_names), 1)
    return InputError(
        f"unknown setting {name}" + (f"; did you mean {matches[0]}?" if matches else "")
    )


def _validate_text(name: str, value: str) -> None:
    """Reject what `pathlib` would later raise a ValueError or a RuntimeError for."""
    if "\0" in value:
        raise InputError(f"setting {name} has a null character: {value!r}")
    try:
        Path(value).expanduser()
    except RuntimeError:
        raise InputError(
            f"setting {name} names a home directory that is unknown: {value}"
        ) from None


def parse_settings(settings_class: type[SettingsT], values: Mapping[str, object]) -> SettingsT:
    """Validate `values`. An unknown name raises InputError, with the closest known name."""
    for name in values.keys() - settings_class.model_fields.keys():
        raise make_unknown_setting_error(str(name), settings_class.model_fields)
    values = {name: str(v) if isinstance(v, PurePath) else v for name, v in values.items()}
    for name, value in values.items():
        if isinstance(value, str):
            _validate_text(name, value)
    try:
        return settings_class.model_validate(values)
    except ValidationError as error:
        problems = (
            f"setting {p['loc'][0]}: {p['msg']} (got {p['input']!r})" if p["loc"] else p["msg"]
            for p in error.errors()
        )
        raise InputError("; ".join(problems)) from None
