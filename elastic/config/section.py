"""The base of every part of the config."""

from typing import Any, get_args

from pydantic import BaseModel, ConfigDict, ValidationInfo, field_validator


def _admits_bool(annotation: Any) -> bool:
    if annotation in (bool, Any, object) or isinstance(annotation, bool):
        return True
    return any(map(_admits_bool, get_args(annotation)))


class Section(BaseModel):
    """Immutable, strict about unknown keys, and documented by its fields' docstrings."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        protected_namespaces=(),
    )

    @field_validator("*", mode="before")
    @classmethod
    def _is_no_stray_bool(cls, value: object, info: ValidationInfo) -> object:
        # pydantic would read `steps: yes` as one step.
        if isinstance(value, bool) and not _admits_bool(cls.model_fields[str(info.field_name)].annotation):
            raise ValueError(f"{str(value).lower()} is not a value for this key, which is not a switch")
        return value
