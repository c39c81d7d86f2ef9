"""The schemas of the forms that have no equivalent schema in the API."""

from pydantic import BaseModel

from housecall_core.identifiers import LongText, Title


class RegistrationForm(BaseModel):
    name: Title


class ProfileForm(BaseModel):
    name: Title
    wants_results: bool = False


class TokenForm(BaseModel):
    token_name: Title


class TeamDescriptionForm(BaseModel):
    team_description: LongText
