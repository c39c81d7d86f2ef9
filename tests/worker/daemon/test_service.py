import signal

import pytest

from housecall_core.errors import InputError
from housecall_worker.daemon import service
from housecall_worker.daemon.worker import Worker
from housecall_worker.settings import SiteSettings
from tests.support.stub_server import MockServerClient


@pytest.mark.parametrize("failing_method", ["run_maintenance", "drain_queue"])
def test_an_error_in_a_loop_stops_the_worker_with_an_error_that_omits_its_text(
    site, tmp_path, monkeypatch, failing_method
):
    def raise_error(_worker):
        raise RuntimeError("a value from the data")

    monkeypatch.setattr(Worker, failing_method, raise_error)
    monkeypatch.setattr(signal, "signal", lambda _number, _handler: None)
    monkeypatch.setattr(service.celery_app, "consume_wake_messages", lambda *_, **__: None)
    # The command line exits with 1 after an InputError.
    with pytest.raises(
        InputError, match=r"^The worker stopped after an unexpected RuntimeError\.$"
    ):
        service.run_worker_service(
            SiteSettings(home=tmp_path, runner="process"),
            store=site.store,
            server_client=MockServerClient(site.store),
            site_token="token",
            create_model_loader=lambda *_, **__: None,
        )
