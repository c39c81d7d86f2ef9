"""The long-lived objects that the routes and pages of one application share."""

import asyncio
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

from starlette.requests import Request

from housecall_server.accounts.rate_limits import RateLimiter
from housecall_server.infrastructure.cache import TickAlignedCache
from housecall_server.infrastructure.unit_of_work import UnitOfWork
from housecall_server.monitoring.metrics import ServerMetrics
from housecall_server.notifications.smtp import SmtpMailer
from housecall_server.registry.blob_store import BlobStore
from housecall_server.settings import ServerSettings


@dataclass(frozen=True)
class AppContext:
    """The shared objects. A route passes individual fields to a service, not the whole context."""

    settings: ServerSettings
    unit_of_work: UnitOfWork
    cache: TickAlignedCache
    blob_store: BlobStore
    mailer: SmtpMailer
    rate_limiter: RateLimiter
    # This is None unless `settings.metrics_token` is set.
    metrics: ServerMetrics | None
    bundled_models: list[str]
    # The semaphores that limit concurrent uploads, by team ID. All sites share the key None.
    upload_semaphores: WeakValueDictionary[int | None, asyncio.Semaphore] = field(
        default_factory=WeakValueDictionary
    )


def get_app_context(request: Request) -> AppContext:
    """Return the context of the application that is serving `request`."""
    context: AppContext = request.app.state.context
    return context
