"""The use cases that change what is scored: a site's data versions, and a team's final choice."""

from housecall_core.schemas.submissions import SubmissionPublic
from housecall_core.schemas.worker import DataVersionRegistration
from housecall_server.accounts.principal import Principal
from housecall_server.challenges import data_versions
from housecall_server.challenges.authorization import authorize_version_change
from housecall_server.infrastructure.unit_of_work import UnitOfWork
from housecall_server.phases import finals, rotation
from housecall_server.runs.service import notify_workers_of_queued_runs
from housecall_server.submissions import serializers
from housecall_server.submissions.service import list_authorized_runs


def register_data_version(
    unit_of_work: UnitOfWork, principal: Principal, registration: DataVersionRegistration
) -> None:
    """Record a site's new data version, move unstarted runs to it, and queue its reruns."""
    with unit_of_work.begin_write() as transaction:
        session, now = transaction.session, transaction.now
        challenge, site_id = authorize_version_change(
            session, principal, registration.challenge, registration.name, registration=registration
        )
        data_versions.insert_data_version(session, challenge, site_id, registration, now)
        rotation.retarget_challenge_runs(session, challenge, now)
        rotation.reconcile_runs(session, challenge, now)
        notify_workers_of_queued_runs(transaction)


def withdraw_data_version(
    unit_of_work: UnitOfWork, principal: Principal, challenge_name: str, version_name: str
) -> None:
    with unit_of_work.begin_write() as transaction:
        session = transaction.session
        challenge, site_id = authorize_version_change(
            session, principal, challenge_name, version_name
        )
        version = data_versions.get_data_version(session, challenge, site_id, version_name)
        rotation.mark_version_withdrawn(session, challenge, version, transaction.now)


def purge_data_version(
    unit_of_work: UnitOfWork, principal: Principal, challenge_name: str, version_name: str
) -> None:
    """Mark the data version as purged, or raise ConflictError if runs still need it."""
    with unit_of_work.begin_write() as transaction:
        session = transaction.session
        challenge, site_id = authorize_version_change(
            session, principal, challenge_name, version_name
        )
        # The version is unknown if its registration never reached the server.
        if version := data_versions.find_data_version(session, challenge, site_id, version_name):
            rotation.mark_version_purged(session, challenge, version, transaction.now)


def choose_final_submission(
    unit_of_work: UnitOfWork, principal: Principal, submission_id: int
) -> SubmissionPublic:
    """Make the submission its team's choice for the final phase."""
    with unit_of_work.begin_write() as transaction:
        session, now = transaction.session, transaction.now
        runs = list_authorized_runs(session, principal, submission_id)
        finals.mark_submission_chosen(session, runs[0].submission, now)
        return serializers.serialize_submission(session, runs, now)
