"""Builds the web application from its settings."""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from datetime import UTC, datetime
from importlib.metadata import version

from fastapi import FastAPI
from fastapi.staticfiles import StaticFiles

from housecall_core.units import BYTES_PER_MB
from housecall_server.accounts.rate_limits import RateLimiter
from housecall_server.api.router import router as api_router
from housecall_server.audit.listeners import build_audit_actor_middleware
from housecall_server.error_handlers import install_error_handlers
from housecall_server.http import middleware
from housecall_server.http.app_context import AppContext
from housecall_server.http.response_cache import ResponseCacheMiddleware
from housecall_server.infrastructure.cache import TickAlignedCache
from housecall_server.infrastructure.change_notifier import SubmissionChangeNotifier
from housecall_server.infrastructure.database import Database
from housecall_server.infrastructure.unit_of_work import UnitOfWork
from housecall_server.infrastructure.worker_notifier import WorkerNotifier
from housecall_server.jobs import scheduler
from housecall_server.monitoring.metrics import ServerMetrics
from housecall_server.notifications.smtp import SmtpMailer
from housecall_server.registry.blob_store import BlobStore
from housecall_server.settings import ServerSettings
from housecall_server.web.context import load_user_roles
from housecall_server.web.router import router as web_router
from housecall_server.web.templating import STATIC_DIRECTORY


def open_database(settings: ServerSettings) -> Database:
    """Open the server's database, creating and migrating it if needed."""
    settings.server_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    database = Database(settings.resolved_database_url)
    database.apply_migrations()
    return database


def create_app(
    settings: ServerSettings,
    *,
    clock: Callable[[], datetime] = lambda: datetime.now(UTC),
    bundled_models: Sequence[str] = (),
) -> FastAPI:
    """Build the application. `bundled_models` names the models that an organizer's form lists."""
    context = _build_app_context(settings, clock, bundled_models)
    app = FastAPI(
        title="Housecall",
        version=version("housecall"),
        lifespan=_run_background_threads,
        openapi_url="/api/openapi.json",
        # FastAPI's documentation pages load scripts from other hosts, which hospitals block.
        docs_url=None,
        redoc_url=None,
    )
    app.state.context = context
    app.include_router(api_router)
    app.include_router(web_router)
    app.mount("/static", StaticFiles(directory=STATIC_DIRECTORY))
    install_error_handlers(app)

    # A request passes through the middleware in the reverse of this order.
    app.add_middleware(middleware.build_body_limit_middleware)
    app.add_middleware(build_audit_actor_middleware)
    app.add_middleware(
        ResponseCacheMiddleware, cache=context.cache, load_user_roles=load_user_roles
    )
    if context.metrics:
        app.add_middleware(
            middleware.build_timing_middleware, request_seconds=context.metrics.request_seconds
        )
    return app


def _build_app_context(
    settings: ServerSettings, clock: Callable[[], datetime], bundled_models: Sequence[str]
) -> AppContext:
    database = open_database(settings)
    # The audit log takes its timestamps from the database's clock.
    database.clock = clock
    unit_of_work = UnitOfWork(database, clock, WorkerNotifier(settings), SubmissionChangeNotifier())
    blob_store = BlobStore(
        settings.server_directory, max_bytes=settings.max_image_mb * BYTES_PER_MB
    )
    metrics = ServerMetrics(unit_of_work, blob_store, settings) if settings.metrics_token else None
    return AppContext(
        settings=settings,
        unit_of_work=unit_of_work,
        cache=TickAlignedCache(database, clock),
        blob_store=blob_store,
        mailer=SmtpMailer(settings),
        rate_limiter=RateLimiter(),
        metrics=metrics,
        bundled_models=list(bundled_models),
    )


@asynccontextmanager
async def _run_background_threads(app: FastAPI) -> AsyncIterator[None]:
    context: AppContext = app.state.context
    unit_of_work = context.unit_of_work
    unit_of_work.worker_notifier.start()
    jobs = scheduler.build_server_jobs(unit_of_work, context.blob_store, context.mailer)
    with scheduler.run_periodic_jobs(jobs):
        yield
    unit_of_work.worker_notifier.stop()
    unit_of_work.database.close()
