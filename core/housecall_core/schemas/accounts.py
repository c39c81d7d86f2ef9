"""API schemas for users, roles and one-time links."""

from datetime import datetime
from enum import StrEnum

from pydantic import BaseModel, Field

from housecall_core.validation import InputSchema


class UserPublic(BaseModel):
    id: int
    name: str
    email: str


class PasswordResetCreate(InputSchema):
    email: str = Field(max_length=254)


class OneTimeLinkPublic(BaseModel):
    # The URL path, relative to the server that created the link.
    path: str
    expires_at: datetime


class Role(StrEnum):
    ORGANIZER = "organizer"
    TEAM = "team"
    SITE = "site"
    # A site's host for dry runs, which has access only to dry runs and their data versions.
    DRY_RUN_HOST = "dry_run_host"
