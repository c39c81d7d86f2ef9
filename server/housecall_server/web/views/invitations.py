"""The page for accepting an invitation to join a team or to become an organizer."""

from fastapi import APIRouter, Response

from housecall_server.http.dependencies import UnitOfWorkDep
from housecall_server.teams import membership_service
from housecall_server.web.context import RequestContextDep, redirect_to

router = APIRouter(prefix="/invitations")


@router.get("/{secret}")
def show_invitation(secret: str, page: RequestContextDep, unit_of_work: UnitOfWorkDep) -> Response:
    invitation = membership_service.get_invitation(unit_of_work, secret)
    return page.render_template(
        "account/invitation.html", team=invitation.team, challenge=invitation.challenge
    )


@router.post("/{secret}")
def accept_invitation(
    secret: str, page: RequestContextDep, unit_of_work: UnitOfWorkDep
) -> Response:
    account = page.require_account()
    with page.redisplay_form_on_error(lambda: show_invitation(secret, page, unit_of_work)):
        invitation = membership_service.accept_invitation(
            unit_of_work,
            account,
            secret,
            accepted_terms_digest=page.form.get("accepted"),
            can_send_email=page.can_send_email,
        )
    if invitation.team:
        return redirect_to(f"/challenges/{invitation.team.challenge}/team", notice="joined")
    if invitation.challenge:
        return redirect_to(f"/challenges/{invitation.challenge.name}/manage", notice="organizer")
    return redirect_to("/server", notice="organizer")
