"""The authorization rules of the worker protocol.

A worker that takes hidden runs uses the site's token. A worker that takes only dry runs uses the
site's dry-run token, which gives access only to the records of such workers and to the dry runs
that are leased to them.
"""

from sqlmodel import Session

from housecall_core.schemas.accounts import Role
from housecall_core.schemas.worker import WorkerRegistration
from housecall_core.states import RunKind
from housecall_server.accounts.authorization import require_site_id
from housecall_server.accounts.principal import Principal
from housecall_server.errors import ConflictError, ForbiddenError, NotFoundError
from housecall_server.models.challenges import Site, Worker
from housecall_server.models.runs import Run
from housecall_server.runs import lifecycle, workers


def authorize_worker_registration(
    session: Session, principal: Principal, registration: WorkerRegistration
) -> int:
    """Return the principal's site ID, if its token is the right kind for the worker."""
    site_id = require_site_id(principal, allow_dry_run_host=True)
    takes_hidden = RunKind.HIDDEN in registration.takes
    if takes_hidden and principal.role is Role.DRY_RUN_HOST:
        raise ForbiddenError(
            f"The worker {registration.worker} takes hidden runs, but has a dry-run token. On the "
            "host for dry runs, set HOUSECALL_TAKES=dry. On the host for hidden runs, log in with "
            "the site's token."
        )
    if not takes_hidden and principal.role is Role.SITE:
        add_command = f"housecall site add {session.get_one(Site, site_id).name}"
        raise ForbiddenError(
            f"The worker {registration.worker} takes only dry runs, but has the site's token, "
            "which also gives access to hidden runs. Ask an organizer for the token from "
            f"`{add_command} --dry-runs-only`, and give it to `housecall login` or set it as "
            "site_token. If this host has run containers, also have the site's token replaced, "
            f"with `{add_command} --replace`."
        )
    return site_id


def get_authorized_worker(session: Session, principal: Principal, worker_name: str) -> Worker:
    """Return the worker that was registered as `worker_name` with the principal's kind of token."""
    site_id = require_site_id(principal, allow_dry_run_host=True)
    takes_hidden = principal.role is Role.SITE
    worker = workers.find_worker(session, site_id, worker_name, takes_hidden=takes_hidden)
    if worker is None:
        raise ConflictError(
            f"The worker {worker_name} is not registered. Restart the worker to register it."
        )
    return worker


def get_authorized_run(session: Session, principal: Principal, run_name: str) -> Run:
    """Return one of the site's runs, or raise NotFoundError.

    With a dry-run token, the run must be a dry run, and the worker that most recently leased the
    run must take only dry runs.
    """
    site_id = require_site_id(principal, allow_dry_run_host=True)
    run = lifecycle.get_site_run(session, site_id, run_name)
    if principal.role is Role.DRY_RUN_HOST and (
        run.kind is not RunKind.DRY
        or run.worker_id is None
        or session.get_one(Worker, run.worker_id).takes_hidden
    ):
        raise NotFoundError("This site has no such run.")
    return run
