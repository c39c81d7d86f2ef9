"""Summarizes a challenge's schedule as the label that pages show beside its title."""

from dataclasses import dataclass
from datetime import datetime

from housecall_core.schemas.challenges import ChallengePublic


@dataclass(frozen=True)
class ChallengeStatus:
    """A status label. `is_over` means that the challenge will accept no more hidden runs."""

    label: str
    css_class: str = ""
    next_event: str = ""
    next_event_at: datetime | None = None
    is_over: bool = False


def get_challenge_status(challenge: ChallengePublic, now: datetime) -> ChallengeStatus:
    versions_by_site = [
        [version for version in site.versions if not version.withdrawn] for site in challenge.sites
    ]
    has_final_by_site = [
        any(version.final for version in versions) for versions in versions_by_site if versions
    ]
    if has_final_by_site and all(has_final_by_site):
        return ChallengeStatus("Finished", "other", is_over=True)
    phase = challenge.get_latest_phase(now)
    if not challenge.phases or (phase and not phase.has_closed(now)):
        if not any(site.current_version for site in challenge.sites):
            return ChallengeStatus("Waiting for data", "warn")
        if phase and phase.closes:
            return ChallengeStatus("Open", "good", f"The “{phase.name}” phase closes", phase.closes)
        return ChallengeStatus("Open", "good")
    for next_phase in challenge.phases:
        if not next_phase.final and not next_phase.has_opened(now):
            label = "Between phases" if phase else "Not open yet"
            return ChallengeStatus(
                label, "warn", f"The “{next_phase.name}” phase opens", next_phase.opens
            )
    final_phase = challenge.final_phase
    if final_phase and not final_phase.has_closed(now):
        return ChallengeStatus(
            "Final phase", "warn", "Final submissions are fixed", final_phase.closes, is_over=True
        )
    return ChallengeStatus("Final leaderboard sealed" if final_phase else "Closed", is_over=True)
