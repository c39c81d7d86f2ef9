"""The constraint naming convention, column types and mixins that all models share."""

from enum import StrEnum
from typing import Any

from sqlalchemy import Enum
from sqlmodel import Field, SQLModel

SQLModel.metadata.naming_convention = {
    "ix": "ix_%(table_name)s_%(column_0_N_name)s",
    "uq": "uq_%(table_name)s_%(column_0_N_name)s",
    "fk": "fk_%(table_name)s_%(column_0_name)s",
    "pk": "pk_%(table_name)s",
}


def build_text_enum_type(enum_class: type[StrEnum]) -> Any:
    """Return a column type that stores an enum as text, since native enums are hard to extend."""
    return Enum(
        enum_class,
        native_enum=False,
        length=32,
        values_callable=lambda members: [member.value for member in members],
    )


class IdMixin(SQLModel):
    id: int = Field(default=None, primary_key=True)
