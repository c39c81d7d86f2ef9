"""A predictor scores new patients. It is one stored model, or an ensemble of stored models."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import itemgetter

import numpy as np
from numpy.typing import NDArray

from housecall_worker.deployment.model_host import Site
from housecall_worker.deployment.stored_models import (
    StoredModel,
    find_stored_model,
)
from housecall_worker.store.data_version import DataVersion

type Scores = NDArray[np.float64]


@dataclass(frozen=True)
class Predictor:
    description: str
    # All models were scored on the same data version.
    models: list[StoredModel]
    # Takes the scores of each of `models`.
    combine_scores: Callable[[Sequence[Scores]], Scores]

    @property
    def version(self) -> DataVersion:
        return self.models[0].version

    @property
    def training_versions(self) -> list[DataVersion]:
        versions = {model.training_version.name: model.training_version for model in self.models}
        return list(versions.values())


def load_submission_predictor(
    site: Site, submission_id: int, version_name: str | None
) -> Predictor:
    model = find_stored_model(site.store, site.server_client, submission_id, version_name)
    description = f"submission {submission_id}, trained on {model.training_version.name}"
    return Predictor(description, [model], itemgetter(0))
