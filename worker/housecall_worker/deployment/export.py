"""Exports a stored model as one archive that runs with plain Docker."""

import json
import shutil
import tarfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from housecall_core.contract import Stage, list_stage_mounts
from housecall_core.errors import InputError
from housecall_core.files import path_exists
from housecall_core.schemas.stored_models import RunDescription
from housecall_core.temporary_directories import create_temporary_directory
from housecall_data.questions.schema import Question
from housecall_data.workspace import ProgressLogger
from housecall_worker.deployment.image_export import export_image
from housecall_worker.deployment.model_card import render_model_card
from housecall_worker.deployment.model_host import ModelHost, Site, open_model_host
from housecall_worker.deployment.private_files import check_output_path, stage_private_file
from housecall_worker.deployment.run_script import write_run_script
from housecall_worker.deployment.stored_models import DICTIONARY_PATH, StoredModel
from housecall_worker.egress.run_descriptions import fetch_run_descriptions
from housecall_worker.releases.question_changes import serialize_question
from housecall_worker.runners.sandbox import get_sandbox_user


def export_model(
    site: Site,
    model: StoredModel,
    question: Question,
    output_path: Path,
    *,
    require_approval: Callable[[], object],
    log_progress: ProgressLogger,
) -> None:
    """Write a tar archive with the image, the trained model, a run script and a model card.

    `require_approval` is called before anything is written. It must raise to decline.
    """
    check_output_path(output_path)
    if model.needs_process_runner:
        raise InputError(
            f"The process runner trained submission {model.submission_id}, so its model has no "
            "image to export. Start a worker with the Docker runner, and ask an organizer to run "
            f"`housecall rerun {model.submission_id}`."
        )
    model.version.require_file_integrity(DICTIONARY_PATH)
    require_approval()
    details = {"challenge": model.version.challenge, **model.audit_details}
    with (
        open_model_host(site, [model], log_progress) as host,
        create_temporary_directory(site.store.root) as directory,
    ):
        _write_archive_contents(host, model, question, directory, log_progress)
        log_progress("Writing the archive")
        with (
            stage_private_file(site.store, output_path, "exported a model", details) as staged_path,
            tarfile.open(staged_path, "w") as archive,
        ):
            archive.add(directory, f"submission-{model.submission_id}", filter=_make_private)


def _write_archive_contents(
    host: ModelHost,
    model: StoredModel,
    question: Question,
    directory: Path,
    log_progress: ProgressLogger,
) -> None:
    site = host.site
    as_image_user = site.settings.allow_image_user
    limits = model.settings.limits.apply_caps(site.settings.caps)
    # The number of threads can change a model's rounding, so use the site's CPU count.
    limits = limits.model_copy(update={"cpus": min(limits.cpus, host.runner.host.cpu_count)})
    (files_directory := directory / "container-files").mkdir()
    log_progress("Saving the image")
    inspection = export_image(host, model, directory / "image.tar")
    if not as_image_user:
        (files_directory / "app.tar").write_bytes(inspection.ownership_archive)
    _write_model_archive(model, files_directory / "model.tar", as_image_user=as_image_user)
    write_run_script(
        directory / "run.sh",
        directory / "sandbox",
        model.settings,
        limits,
        as_image_user=as_image_user,
        working_directory=None if as_image_user else inspection.working_directory,
    )
    shutil.copy(model.version.directory / DICTIONARY_PATH, directory)
    (directory / "question.json").write_text(json.dumps(serialize_question(question), indent=2))
    card = render_model_card(
        model,
        question,
        _fetch_run_description(site, model, log_progress),
        limits=limits,
        platform=host.runner.host.platform,
    )
    (directory / "MODEL_CARD.md").write_text(card, encoding="utf-8")


def _fetch_run_description(
    site: Site, model: StoredModel, log_progress: ProgressLogger
) -> RunDescription | None:
    """Describe `model.scored_run`, or return None if the server is unavailable or lacks the run."""
    run_id = model.scored_run.run_id
    try:
        return fetch_run_descriptions(site.server_client, [run_id]).get(run_id)
    except InputError as error:
        log_progress(f"Warning: the model card will not name the team. {error}")
        return None


def _write_model_archive(model: StoredModel, path: Path, *, as_image_user: bool) -> None:
    """Write the initial content of each writable mount, for `docker cp`.

    A container chose the names and link targets in this archive, so it is extracted only inside
    another container. No link is followed here.
    """

    def assign_owner(member: tarfile.TarInfo, *, mount_name: str) -> tarfile.TarInfo:
        if not as_image_user:
            member.uid, member.gid = get_sandbox_user()
        member.uname = member.gname = ""
        member.mode = 0o777 if member.name == mount_name else member.mode & 0o777
        return member

    with tarfile.open(path, "w") as archive:
        for mount in list_stage_mounts(model.settings.contract, Stage.INFER):
            if mount.read_only:
                continue
            mount_name = mount.target.lstrip("/")
            assign_mount_owner = partial(assign_owner, mount_name=mount_name)
            if path_exists(source := model.trained_directory / mount.directory_name):
                archive.add(source, mount_name, filter=assign_mount_owner)
            else:
                member = tarfile.TarInfo(mount_name)
                member.type = tarfile.DIRTYPE
                archive.addfile(assign_mount_owner(member))


def _make_private(member: tarfile.TarInfo) -> tarfile.TarInfo:
    """Let only the user who extracts `member` read it."""
    mode = 0o700 if member.mode & 0o100 else 0o600
    return member.replace(mode=mode, uid=0, gid=0, uname="", gname="", deep=False)
