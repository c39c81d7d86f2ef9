"""Model options: defaults in a dataclass, and overrides in options.toml."""

import tomllib
from dataclasses import dataclass, fields
from math import inf
from pathlib import Path
from typing import Literal, get_args, get_origin, get_type_hints

OPTIONS_FILENAME = "options.toml"
_SEED_LIMIT = 2**32


@dataclass(frozen=True)
class Options:
    """The options of every model. Subclass this to add options; their types are validated."""

    seed: int = 0
    # The fraction of each patient's visits, earliest first, from which to predict.
    visit_share: float = 1.0
    # A code becomes a feature only if at least this many patients have it.
    fewest_people: int = 20

    def __post_init__(self) -> None:
        for name, field_type in get_type_hints(type(self)).items():
            value = getattr(self, name)
            if get_origin(field_type) is Literal:
                choices = get_args(field_type)
                self.check_option(name, value in choices, f"one of {', '.join(map(str, choices))}")
            elif field_type is bool:
                self.check_option(name, isinstance(value, bool), "true or false")
            elif field_type is int:
                self.check_option(name, type(value) is int and value >= 0, "a whole number")
            elif field_type is float:
                self.check_option(
                    name, type(value) in (int, float) and 0 <= value < inf, "0 or more"
                )
        self.check_option("seed", self.seed < _SEED_LIMIT, f"under {_SEED_LIMIT}")
        self.check_option("visit_share", 0 < self.visit_share <= 1, "above 0 and at most 1")

    def check_option(self, name: str, is_valid: bool, expected: str) -> None:
        """Raise ValueError, naming the option and its `expected` values, unless `is_valid`."""
        if not is_valid:
            raise ValueError(f"{name} must be {expected}, not {getattr(self, name)!r}")


def read_options[OptionsT: Options](options_class: type[OptionsT], directory: Path) -> OptionsT:
    """Read options.toml from `directory`, if it exists. Exit with a message if it is invalid."""
    path = directory / OPTIONS_FILENAME
    try:
        overrides = tomllib.loads(path.read_text("utf-8-sig"))
        known_names = [field.name for field in fields(options_class)]
        if unknown_names := set(overrides) - set(known_names):
            raise ValueError(
                f"no option is named {min(unknown_names)}. Choose from: {', '.join(known_names)}"
            )
        return options_class(**overrides)
    except FileNotFoundError:
        return options_class()
    except RecursionError:
        raise SystemExit(f"{OPTIONS_FILENAME}: tables or arrays are nested too deeply.") from None
    except ValueError as error:
        raise SystemExit(f"{OPTIONS_FILENAME}: {error}.") from None
