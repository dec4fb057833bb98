"""The base of all typed settings.

Each package keeps its settings in a `settings.py` that imports no model library, so that a mistyped value is
answered at once. `conf/` explains each setting and has its default. The core's settings repeat their defaults in
Python, and a test keeps the two equal.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, StringConstraints, ValidationInfo, field_validator

Filled = Annotated[str, StringConstraints(min_length=1)]
OneOrMore = BeforeValidator(lambda value: [value] if isinstance(value, str | int | float) else value)

GOLD_PAIRS = 1000  # that gold labels for training, unless labels.pairs is set

_PACKAGE = Path(__file__).parents[1]
# A wheel carries conf/ inside the package; a checkout has it at the top.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parents[1] / "conf"


class Settings(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        defer_build=True,
        serialize_by_alias=True,
    )

    def described(self, names: str, ignoring: str = "") -> dict[str, Any]:
        """For a stage's key: the named settings, and any other only where it differs from its default.

        So a new setting changes no key until it is used. Its default must stay what the code did without it.
        """
        others = self.model_dump(mode="json", exclude=set(ignoring.split()), exclude_defaults=True)
        values = self.model_dump(mode="json")
        return others | {name: values[name] for name in names.split()}

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_flag_as_number(cls, value: Any, info: ValidationInfo) -> Any:
        field = cls.model_fields[str(info.field_name)]
        if isinstance(value, bool) and "bool" not in str(field.annotation):
            raise ValueError("true and false are not values of this setting")
        return value


def is_under(key: str, parts: Sequence[str]) -> bool:
    return any(key == part or key.startswith(f"{part}.") for part in parts)


def flattened(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings by their dotted keys."""
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        flat |= flattened(value, f"{prefix}{name}.") if isinstance(value, dict) else {prefix + name: value}
    return flat
