"""API schemas for challenges, sites and data versions."""

from pydantic import BaseModel, ConfigDict

from housecall_core.challenge_spec import ChallengeSpec
from housecall_core.identifiers import Digest, ResourceName
from housecall_core.validation import InputSchema


class DataVersionPublic(BaseModel):
    name: str
    phase: str | None
    final: bool
    withdrawn: bool


class SitePublic(BaseModel):
    name: str
    # The data versions that have a leaderboard, oldest first.
    versions: list[DataVersionPublic]
    current_version: str | None


class ChallengePublic(ChallengeSpec):
    model_config = ConfigDict(extra="ignore")

    platform: str
    sites: list[SitePublic]
    # `versions` and `current_version` describe the first site in `sites`.
    versions: list[str]
    current_version: str | None
    # The digest of the synthetic split, if the challenge offers one for download.
    download: Digest | None


class SiteCreate(InputSchema):
    name: ResourceName
    # Whether to issue the dry-run token instead of the site's token.
    dry_runs_only: bool = False


class SiteWithToken(BaseModel):
    name: str
    token: str
