"""The terms that a person accepts on joining a team."""

from housecall_core.challenge_spec import ChallengeSpec

DEFAULT_TERMS = (
    "I will not try to identify a patient, or to extract records through my submissions. "
    "I will take part through one team only. "
    "The site may keep my submitted images and the models that it trains with them, use them to "
    "score its patients, and export them to run outside this platform."
)


def get_terms_text(spec: ChallengeSpec) -> str:
    """Return the text that a membership stores, so that a change of the default is noticed too."""
    return spec.terms or DEFAULT_TERMS
