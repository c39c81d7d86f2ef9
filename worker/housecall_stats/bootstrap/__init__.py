"""AUROC and AUPRC with paired bootstrap resamples.

These modules import Numba, and that import is slow.
"""
