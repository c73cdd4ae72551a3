"""The base class of the layout's Pydantic models."""

from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from poseadapter.layout.problems import DUPLICATE_KEY, LayoutError, convert_validation_error

_MIN_KEY_SIMILARITY = 0.65  # above that of unrelated keys such as "color" and "polar", which is 0.6


class StrictModel(BaseModel):
    """Immutable base model that rejects unknown keys, treats `null` as absent and validates copies."""

    model_config = ConfigDict(frozen=True, extra="forbid")
    consumed_keys: ClassVar[tuple[str, ...]] = ()
    key_hints: ClassVar[dict[str, str]] = {}  # the advice for each unknown key that is not a misspelling

    @model_validator(mode="before")
    @classmethod
    def _preprocess(cls, data: Any) -> Any:
        return data if isinstance(data, cls) else cls._validate_keys(data)

    @classmethod
    def _validate_keys(cls, data: Any) -> dict[str, Any]:
        if not isinstance(data, Mapping):
            raise ValueError(f'{data!r:.40} has the wrong form. Write keys and values in braces: {{"key": value}}.')
        for key, value in data.items():
            if value is DUPLICATE_KEY:
                raise ValueError(f'the key "{key:.40}" is given twice. Keep one.')
            if key not in cls.__pydantic_fields__ and key not in cls.consumed_keys:
                raise ValueError(f'unknown key "{key!s:.40}". {cls._suggest_key(str(key)[:40].strip().lower())}')
        return {key: value for key, value in data.items() if value is not None}

    @classmethod
    def _suggest_key(cls, key: str) -> str:
        if key in cls.key_hints:
            return cls.key_hints[key]
        valid_keys = [*cls.model_fields, *cls.consumed_keys]
        if suggestions := get_close_matches(key, valid_keys, n=1, cutoff=_MIN_KEY_SIMILARITY):
            return f'Did you mean "{suggestions[0]}"?'
        return f"Remove it, or use one of {', '.join(valid_keys)}."

    @classmethod
    def parse(cls, data: Any, source: str = "layout") -> Self:
        """Validate `data`. On failure, raise a `LayoutError` that names the input as `source`."""
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            raise LayoutError(source, convert_validation_error(error, data)) from None

    def replace(self, **changes: Any) -> Self:
        """Return a validated copy with `changes` applied."""
        return self.parse({**self.__dict__, **changes})
