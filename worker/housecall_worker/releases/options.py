"""The options of a release."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date

from housecall_core.challenge_spec import Phase
from housecall_core.contract import Contract
from housecall_core.states import RerunPolicy
from housecall_core.text_encoding import Encoding
from housecall_data.questions.schema import Question


@dataclass(frozen=True)
class ReleaseOptions:
    # Required to split an OMOP export. For a source that is already split, it adds leakage checks.
    question: Question | None = None
    # The last day that the export covers. By default, it is inferred from the export's records.
    as_of: date | None = None
    # The encoding of the source's text files.
    encoding: Encoding = "utf-8"
    contract: Contract = Contract.COVID
    phase: Phase | None = None
    rerun: RerunPolicy = RerunPolicy.RETRAIN
    # The concepts whose records are removed.
    hidden_concept_ids: Sequence[int] = ()
    # The concepts that are exempt from the check for label leakage.
    accepted_concept_ids: Sequence[int] = ()
    # Whether `question` may differ in meaning from the latest version's question, or be None.
    new_question: bool = False
    # Whether people may be in a different partition than in earlier versions.
    moving_window: bool = False
    # Whether a final phase may evaluate people from earlier versions.
    reuse_patients: bool = False
    # Whether to evaluate only people who are in no earlier version, as a final phase does.
    new_patients_only: bool = False
    # Whether to upload the version, so that anyone can download it. Applies only to dry-run data.
    offer_download: bool = False
    # Whether to build and check the version, but then discard it. Unrelated to `for_dry_runs`.
    check_only: bool = False

    @property
    def is_final(self) -> bool:
        return bool(self.phase and self.phase.final)

    @property
    def requires_unseen_patients(self) -> bool:
        """Whether the evaluation partition must not contain anyone from an earlier version."""
        return self.new_patients_only or (self.is_final and not self.reuse_patients)

    @property
    def effective_question(self) -> Question | None:
        """`question`, with the hidden and the accepted concepts of these options added."""
        if self.question is None:
            return None
        question = self.question.with_hidden_concepts(self.hidden_concept_ids)
        if not self.accepted_concept_ids:
            return question
        return question.model_copy(
            update={"accept": [*question.accept, *self.accepted_concept_ids]}
        )
