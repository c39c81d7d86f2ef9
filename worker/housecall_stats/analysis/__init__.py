"""The analysis of submissions' predictions: ranking, curves, subgroups and ensembles.

The results are not rounded and have no added noise. `housecall_worker.egress.report_tables` decides
what may leave the site.
"""
