"""A division of the samples into subgroups by one attribute."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

NOT_RECORDED = "Not recorded"


@dataclass(frozen=True)
class Grouping:
    attribute: str
    # The sample indexes of each group. No group is empty.
    groups: dict[str, NDArray[np.intp]]
    # All possible group names, if the analysis settings define them. Names that come from the
    # settings reveal nothing about the data.
    declared_group_names: tuple[str, ...] = ()
