"""Builds a worker, and runs its threads until the process is told to stop."""

import logging
import queue
import signal
import threading
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Protocol

from housecall_core.errors import InputError
from housecall_worker.daemon import celery_app
from housecall_worker.daemon.maintenance import MAINTENANCE_INTERVAL_SECONDS
from housecall_worker.daemon.run_executor import BundledModelLoader
from housecall_worker.daemon.worker import Worker
from housecall_worker.egress.client import ServerClient
from housecall_worker.errors import RunCancelledError
from housecall_worker.migration import migrate_versions
from housecall_worker.runners.apptainer.bundled_archives import BundledArchiveLoader
from housecall_worker.runners.apptainer.image_store import RootfsImageStore
from housecall_worker.runners.factory import create_runner
from housecall_worker.settings import SiteSettings
from housecall_worker.store.site_store import SiteStore

logger = logging.getLogger(__name__)

_POLL_INTERVAL_SECONDS = 10


class BundledModelLoaderFactory(Protocol):
    """Supplies the bundled models, whose package the worker does not import."""

    def __call__(self, directory: Path, *, build_images: bool) -> BundledModelLoader: ...


def run_worker_service(
    settings: SiteSettings,
    *,
    store: SiteStore,
    server_client: ServerClient,
    site_token: str,
    create_model_loader: BundledModelLoaderFactory,
) -> None:
    """Run a worker until SIGINT or SIGTERM, and then return its unfinished runs to the server."""
    celery_app.check_broker_settings(settings)
    migrate_versions(store, logger.info)
    runner = create_runner(
        settings,
        owner_id=store.get_owner_id(settings.worker_name),
        layer_cache_directory=store.layer_cache_directory,
    )
    logger.info("Using the %s runner, and the site store %s", settings.runner, store.root)
    load_bundled_model: BundledModelLoader
    if isinstance(runner.image_store, RootfsImageStore):
        load_bundled_model = BundledArchiveLoader(
            settings.bundled_image_directory, runner.image_store
        )
    else:
        load_bundled_model = create_model_loader(
            store.get_work_directory(settings.worker_name) / "bundled",
            build_images=runner.image_store is not None,
        )
    worker = Worker(
        settings,
        store=store,
        runner=runner,
        server_client=server_client,
        load_bundled_model=load_bundled_model,
    )
    _run_until_stopped(worker, site_token)


def _run_until_stopped(worker: Worker, site_token: str) -> None:
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda _number, _frame: worker.stop_event.set())
    settings = worker.settings
    with suppress(RunCancelledError), worker.open_session() as site_name:
        logger.info("The worker %s is ready at the site %s.", settings.worker_name, site_name)
        wake_queue: queue.Queue[None] = queue.Queue(maxsize=1)
        consume_messages = partial(
            celery_app.consume_wake_messages,
            settings,
            site_name=site_name,
            site_token=site_token,
            on_wake=partial(_wake_one_slot, wake_queue),
            stop_event=worker.stop_event,
        )
        # The thread is a daemon, so that a broker that does not respond cannot delay the exit.
        threading.Thread(target=consume_messages, name="broker", daemon=True).start()
        _run_loops(worker, wake_queue)


def _run_loops(worker: Worker, wake_queue: queue.Queue[None]) -> None:
    """Run the maintenance loop and each slot's claim loop. An error in any loop stops them all."""
    slot_count = worker.settings.slots
    with ThreadPoolExecutor(slot_count + 1) as thread_pool:
        futures = [thread_pool.submit(_run_maintenance_loop, worker)]
        futures += (
            thread_pool.submit(_run_claim_loop, worker, wake_queue) for _ in range(slot_count)
        )
        try:
            # The timeout lets this thread run a signal's handler if another thread got the signal.
            while not wait(futures, timeout=1, return_when=FIRST_COMPLETED).done:
                pass
        finally:
            worker.stop_event.set()
            wake_queue.shutdown(immediate=True)
    for future in futures:
        if error := future.exception():
            # The error's text could quote patient data.
            raise InputError(f"The worker stopped after an unexpected {type(error).__name__}.")


def _run_maintenance_loop(worker: Worker) -> None:
    worker.run_maintenance()
    while not worker.stop_event.wait(MAINTENANCE_INTERVAL_SECONDS):
        worker.run_maintenance()


def _run_claim_loop(worker: Worker, wake_queue: queue.Queue[None]) -> None:
    """Claim runs after each message. Also poll, so that a broker outage only delays runs."""
    with suppress(queue.ShutDown):
        while True:
            worker.drain_queue()
            with suppress(queue.Empty):
                wake_queue.get(timeout=_POLL_INTERVAL_SECONDS)


def _wake_one_slot(wake_queue: queue.Queue[None]) -> None:
    # One pending item is enough, since the server sends another message after each claim.
    with suppress(queue.Full, queue.ShutDown):
        wake_queue.put_nowait(None)
