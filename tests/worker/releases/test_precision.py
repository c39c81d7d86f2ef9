"""The precision that a release expects from its evaluation partition."""

from housecall_core.analysis_spec import AnalysisSpec
from housecall_data.splitting.partition_size import PartitionSize
from housecall_worker.releases.precision import estimate_precision


def test_further_samples_of_the_same_patients_do_not_improve_the_estimate():
    size = PartitionSize(people=500, cases=150, samples=2000, people_with_case=50, batches=10)
    expected = estimate_precision(PartitionSize(people=500, cases=50), AnalysisSpec())
    assert estimate_precision(size, AnalysisSpec()) == expected


def test_estimate_exists_if_every_patient_has_a_case():
    size = PartitionSize(people=50, cases=50, samples=100, people_with_case=50, batches=2)
    expected = estimate_precision(PartitionSize(people=75, cases=50), AnalysisSpec())
    actual = estimate_precision(size, AnalysisSpec())
    assert actual.auroc_interval_width == expected.auroc_interval_width
