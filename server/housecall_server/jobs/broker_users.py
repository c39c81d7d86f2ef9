"""Keeps the broker's users consistent with the sites' tokens."""

from sqlmodel import select

from housecall_core.broker import derive_broker_password, get_queue_key, get_queue_name
from housecall_core.schemas.accounts import Role
from housecall_core.states import RunKind
from housecall_server.infrastructure.database import Database
from housecall_server.infrastructure.worker_notifier import WorkerNotifier
from housecall_server.models.accounts import Token
from housecall_server.models.challenges import Site


def update_broker_users(database: Database, worker_notifier: WorkerNotifier) -> None:
    """Let each site token read the queues of the runs that the token may claim, and no other queue.

    This job repeats, because Redis forgets its users when it restarts.
    """
    with database.open_read_session() as session:
        sites = session.exec(select(Site)).all()
        site_tokens = session.exec(select(Token).join(Site)).all()
    worker_notifier.update_users(
        {
            get_queue_name(get_queue_key(site.name, [kind])): [
                derive_broker_password(token.digest)
                for token in site_tokens
                if token.site_id == site.id and (kind is RunKind.DRY or token.role is Role.SITE)
            ]
            for site in sites
            for kind in RunKind
        }
    )
