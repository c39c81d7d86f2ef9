"""The FastAPI dependencies and parameter types that API routes and pages share."""

from typing import Annotated

from fastapi import Depends, Path, Query, Request

from housecall_core.identifiers import DIGEST_PATTERN, NAME_PATTERN
from housecall_server.http.app_context import AppContext, get_app_context
from housecall_server.infrastructure.unit_of_work import UnitOfWork

MAX_NAME_LENGTH = 64
# PostgreSQL rejects a comparison of an INTEGER column with a value at or above this limit.
_INTEGER_LIMIT = 2**31


# The dependencies are coroutines, because FastAPI would run plain functions in a thread pool.
async def _get_app_context(request: Request) -> AppContext:
    return get_app_context(request)


async def _get_unit_of_work(request: Request) -> UnitOfWork:
    return get_app_context(request).unit_of_work


AppContextDep = Annotated[AppContext, Depends(_get_app_context)]
UnitOfWorkDep = Annotated[UnitOfWork, Depends(_get_unit_of_work)]

NamePathParam = Annotated[str, Path(pattern=NAME_PATTERN, max_length=MAX_NAME_LENGTH)]
IdPathParam = Annotated[int, Path(ge=1, lt=_INTEGER_LIMIT)]
DigestPathParam = Annotated[str, Path(pattern=DIGEST_PATTERN)]
# The next two types bind the path placeholders `{name}` and `{number}` to route parameters with
# other names, such as `challenge_name` and `account_id`.
ChallengeNamePathParam = Annotated[
    str, Path(alias="name", pattern=NAME_PATTERN, max_length=MAX_NAME_LENGTH)
]
NumberPathParam = Annotated[int, Path(alias="number", ge=1, lt=_INTEGER_LIMIT)]

OptionalNameQuery = Annotated[str | None, Query(max_length=MAX_NAME_LENGTH)]
OptionalIdQuery = Annotated[int | None, Query(ge=1, lt=_INTEGER_LIMIT)]
RankQuery = Annotated[int, Query(ge=1, lt=_INTEGER_LIMIT)]
OffsetQuery = Annotated[int, Query(ge=0, lt=_INTEGER_LIMIT)]
