"""The supervisor: the process that runs one container on a node, and reports to the worker.

A supervisor starts for every stage, so these modules import no third-party library.
"""
