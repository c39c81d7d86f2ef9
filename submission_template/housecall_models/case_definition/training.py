"""Selects criteria, trains a classifier, and derives a rule from the classifier's top ten criteria.

A family is a type of classifier: a decision tree, a random forest or XGBoost.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations, product
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_selection import RFE, chi2
from sklearn.tree import DecisionTreeClassifier
from xgboost.sklearn import XGBClassifier

from housecall_models.case_definition.criteria_matrix import BoolArray, CriteriaMatrix
from housecall_models.case_definition.metrics import ConfusionMatrix
from housecall_models.case_definition.options import CaseDefinitionOptions
from housecall_models.case_definition.rules import Criterion, Rule
from housecall_models.shared.omop import Labels
from housecall_models.tabular.selection import Indices, create_folds

SHORTLIST_SIZE = 200
CHI_SQUARE_FEATURE_COUNT = 50
RFE_FEATURE_COUNTS = (10, 20)
TREE_DEPTHS = (3, 6)
TREE_COUNT = 40
RULE_CANDIDATE_COUNT = 10

# Ordered from simplest to most complex; the simpler family wins a tie. Each estimator uses one
# thread, because the feature matrix has too few columns to benefit from more.
ESTIMATOR_FACTORY_BY_FAMILY = {
    "decision tree": DecisionTreeClassifier,
    "random forest": lambda **parameters: RandomForestClassifier(TREE_COUNT, **parameters),
    "XGBoost": lambda **parameters: XGBClassifier(n_estimators=TREE_COUNT, n_jobs=1, **parameters),
}


class Hyperparameters(NamedTuple):
    family: str
    criterion_count: int
    depth: int


@dataclass(frozen=True)
class Classifier:
    """A fitted estimator, and the feature columns that it was fitted to."""

    columns: Indices
    estimator: Any

    def predict(self, features: BoolArray) -> BoolArray:
        return np.asarray(self.estimator.predict(features[:, self.columns]), dtype=bool)


def shortlist_criteria(
    matches: sparse.csc_array, labels: Labels, options: CaseDefinitionOptions
) -> Indices:
    """Return the sorted column indices of the best SHORTLIST_SIZE criteria in `matches`.

    Criteria are ranked by true positives minus false positives. If several criteria match exactly
    the same patients, only the simplest (the one with the lowest column index) is kept.
    """
    patient_counts, case_counts = np.diff(matches.indptr), labels.astype(float) @ matches
    # Criteria that reach `least_sensitivity` rank first. For a rare disease, true positives minus
    # false positives alone would rank every rare code above a sensitive code that has many false
    # positives.
    is_sensitive = case_counts >= options.least_sensitivity * labels.sum()
    ranked_columns = np.lexsort((patient_counts - 2 * case_counts, ~is_sensitive))
    column_by_patients: dict[bytes, int] = {}
    for column in ranked_columns[patient_counts[ranked_columns] >= options.fewest_people]:
        column_by_patients.setdefault(
            matches.indices[matches.indptr[column] : matches.indptr[column + 1]].tobytes(), column
        )
        if len(column_by_patients) == SHORTLIST_SIZE:
            break
    return np.array(sorted(column_by_patients.values()), dtype=np.intp)


def select_features(features: BoolArray, labels: Labels, seed: int) -> dict[int, Indices]:
    """Return the selected columns for each of RFE_FEATURE_COUNTS.

    Columns are selected by chi-square, and then by recursive feature elimination (RFE).
    """
    # A criterion's chi-square is NaN if no patient in the fold meets the criterion.
    with np.errstate(invalid="ignore"):
        statistics = np.nan_to_num(chi2(features, labels)[0])
    columns = np.sort(np.argsort(-statistics, kind="stable")[:CHI_SQUARE_FEATURE_COUNT])
    columns_by_count = {}
    for count in sorted(RFE_FEATURE_COUNTS, reverse=True):
        if len(columns) > count:
            tree = DecisionTreeClassifier(max_depth=max(TREE_DEPTHS), random_state=seed)
            elimination = RFE(tree, n_features_to_select=count, step=5)
            columns = columns[elimination.fit(features[:, columns], labels).support_]
        columns_by_count[count] = columns
    return columns_by_count


def fit_classifiers(
    grid: Sequence[Hyperparameters], features: BoolArray, labels: Labels, seed: int
) -> Iterator[tuple[Hyperparameters, Classifier]]:
    columns_by_count = select_features(features, labels, seed)
    for parameters in grid:
        columns = columns_by_count[parameters.criterion_count]
        estimator = ESTIMATOR_FACTORY_BY_FAMILY[parameters.family](
            max_depth=parameters.depth, random_state=seed
        )
        yield parameters, Classifier(columns, estimator.fit(features[:, columns], labels))


def tune_families(
    families: Sequence[str], features: BoolArray, labels: Labels, options: CaseDefinitionOptions
) -> Iterator[tuple[Hyperparameters, Classifier]]:
    """Tune each family by inner cross-validation, and refit its best parameters on all rows."""
    grid = [
        Hyperparameters(*values) for values in product(families, RFE_FEATURE_COUNTS, TREE_DEPTHS)
    ]
    metric_sums: dict[Hyperparameters, float] = defaultdict(float)
    for train_rows, test_rows in create_folds(labels, options.inner_folds, options.seed):
        classifiers = fit_classifiers(grid, features[train_rows], labels[train_rows], options.seed)
        for parameters, classifier in classifiers:
            predictions = classifier.predict(features[test_rows])
            confusion = ConfusionMatrix.from_predictions(predictions, labels[test_rows])
            metric_sums[parameters] += confusion.compute_metrics()[options.metric]
    best_parameters = [
        max((point for point in grid if point.family == family), key=metric_sums.__getitem__)
        for family in families
    ]
    return fit_classifiers(best_parameters, features, labels, options.seed)


def compare_families(
    matches: sparse.csc_array, labels: Labels, options: CaseDefinitionOptions
) -> dict[str, ConfusionMatrix]:
    """Evaluate each family by outer cross-validation.

    Neither the shortlist nor the tuning sees the test fold.
    """
    families = list(ESTIMATOR_FACTORY_BY_FAMILY)
    predictions_by_family = {family: np.zeros_like(labels) for family in families}
    for train_rows, test_rows in create_folds(labels, options.outer_folds, options.seed):
        columns = shortlist_criteria(matches[train_rows], labels[train_rows], options)
        features = matches[:, columns].astype(bool).toarray()
        if features.size:
            classifiers = tune_families(families, features[train_rows], labels[train_rows], options)
            for parameters, classifier in classifiers:
                predictions = classifier.predict(features[test_rows])
                predictions_by_family[parameters.family][test_rows] = predictions
    return {
        family: ConfusionMatrix.from_predictions(predictions, labels)
        for family, predictions in predictions_by_family.items()
    }


def enumerate_rules(criteria: Sequence[Criterion]) -> list[Rule]:
    """Return each criterion alone, then each pair joined by AND and by OR.

    Ten criteria give 100 rules.
    """
    pairs = list(combinations(criteria, 2))
    return [
        *(Rule((criterion,)) for criterion in criteria),
        *(Rule(pair, "and") for pair in pairs),
        *(Rule(pair, "or") for pair in pairs),
    ]


@dataclass(frozen=True)
class LearnedDefinition:
    # The estimator's feature columns.
    criteria: list[Criterion]
    estimator: Any
    rule: Rule


def learn_definition(
    matrix: CriteriaMatrix, labels: Labels, options: CaseDefinitionOptions
) -> LearnedDefinition | None:
    """Learn a classifier and a rule. Return None if the shortlist of criteria is empty."""
    columns = shortlist_criteria(matrix.matches, labels, options)
    if not len(columns):
        return None
    print(f"Of {matrix.matches.shape[1]:,} criteria, {len(columns)} are on the shortlist.")
    confusion_by_family = compare_families(matrix.matches, labels, options)
    for family, confusion in confusion_by_family.items():
        print(f"Cross-validated {family}: {confusion}.")
    best_family = max(
        confusion_by_family,
        key=lambda family: confusion_by_family[family].compute_metrics()[options.metric],
    )
    features = matrix.matches[:, columns].astype(bool).toarray()
    [(parameters, classifier)] = tune_families([best_family], features, labels, options)
    print(f"Selected: {parameters.family} of depth {parameters.depth}.")

    criteria = [matrix.get_criterion(column) for column in columns[classifier.columns]]
    importances = classifier.estimator.feature_importances_
    top_indices = np.argsort(-importances, kind="stable")[:RULE_CANDIDATE_COUNT]

    def score_rule(rule: Rule) -> float:
        confusion = ConfusionMatrix.from_predictions(matrix.apply_rule(rule), labels)
        return confusion.compute_metrics()[options.metric]

    # The simplest rule wins a tie: `max` returns the first of equally good rules, and both the
    # criteria and the rules are ordered from simplest to most complex.
    rule = max(enumerate_rules([criteria[index] for index in sorted(top_indices)]), key=score_rule)
    return LearnedDefinition(criteria, classifier.estimator, rule)
