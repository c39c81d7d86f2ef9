"""Finds the approved disclosures that a reader could subtract from a new report's counts.

A disclosure matters if its patients overlap those of the new report. Patients can change partition
between data versions, so each partition is compared with both earlier partitions and their sum.
"""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from housecall_core.analysis_spec import AnalysisSpec
from housecall_core.contract import EVALUATION_PARTITION, TRAINING_PARTITION
from housecall_stats.analysis.attrition import AttritionDisclosure
from housecall_stats.analysis.partitions import (
    PartitionDescription,
    add_disclosures,
    subtract_disclosures,
)
from housecall_stats.analysis.suppression import Disclosure
from housecall_worker.egress.report_approval import ReportDraft, check_analysis_unchanged
from housecall_worker.store.data_version import DataVersion
from housecall_worker.store.source_ids import read_evaluation_labels
from housecall_worker.store.training_labels import read_training_labels

SourceIds = NDArray[np.int64]


class ApprovedDisclosures:
    """The disclosures of one challenge's approved reports. Both mappings are by version name."""

    def __init__(
        self, reports: Mapping[str, ReportDraft], versions: Mapping[str, DataVersion]
    ) -> None:
        self._reports = reports
        self._versions = versions
        self._source_id_cache: dict[tuple[str, str], SourceIds] = {}

    def list_overlapping(self, source_ids: SourceIds, analysis: AnalysisSpec) -> list[Disclosure]:
        """Return the disclosures that share a patient with `source_ids`.

        Raise InputError if `analysis` changes an immutable setting of a report on those patients.
        """
        disclosures = []
        for name, report in self._reports.items():
            partitions = {
                EVALUATION_PARTITION: report.disclosure,
                TRAINING_PARTITION: report.supplement.training,
            }
            overlapping = [
                disclosure
                for partition, disclosure in partitions.items()
                if disclosure and self._has_overlap(source_ids, name, partition)
            ]
            if overlapping:
                check_analysis_unchanged(name, report.analysis, analysis)
            disclosures += overlapping
            if len(overlapping) > 1:
                disclosures.append(add_disclosures(*overlapping))
            disclosures += [
                Disclosure(everyone=cell, groups={})
                for other_name, cell in report.supplement.versions.items()
                if self._has_overlap(source_ids, other_name, EVALUATION_PARTITION)
            ]
        return disclosures

    def list_for_training(
        self, source_ids: SourceIds, evaluation: PartitionDescription, analysis: AnalysisSpec
    ) -> list[Disclosure]:
        """Return the disclosures that restrict the training partition with `source_ids`.

        If patients changed partition since an earlier report, a reader can compare the two reports'
        totals over both partitions. That comparison equals comparing the new training partition
        with the earlier total minus the new evaluation partition.
        """
        disclosures = self.list_overlapping(source_ids, analysis)
        evaluation_ids = evaluation.gold_standard.person_ids
        for name, report in self._reports.items():
            if report.supplement.training and (
                self._has_overlap(source_ids, name, EVALUATION_PARTITION)
                or self._has_overlap(evaluation_ids, name, TRAINING_PARTITION)
            ):
                total = add_disclosures(report.disclosure, report.supplement.training)
                disclosures.append(subtract_disclosures(total, evaluation.disclosure))
        return disclosures

    def list_attrition(self) -> list[AttritionDisclosure]:
        """Return every disclosure of attrition, since all versions select from one population."""
        supplements = (report.supplement for report in self._reports.values())
        return [supplement.attrition for supplement in supplements if supplement.attrition]

    def _has_overlap(self, source_ids: SourceIds, version_name: str, partition: str) -> bool:
        version = self._versions.get(version_name)
        # The patients of a purged or missing version are unknown, so assume that they overlap.
        if version is None or version.is_purged:
            return True
        key = version_name, partition
        if key not in self._source_id_cache:
            is_training = partition == TRAINING_PARTITION
            labels = (
                read_training_labels(version) if is_training else read_evaluation_labels(version)
            )
            self._source_id_cache[key] = labels.gold_standard.person_ids
        return bool(np.isin(source_ids, self._source_id_cache[key]).any())
