"""Builds everything that leaves a site. No other worker package has a network client.

What can leave, and the module that builds it:

`client`           Worker registration, run claims, and the names and digests of data versions.
                   Also the synthetic data of dry runs, which participants can download.
`run_reporter`     A run's state, a failure reason from a fixed list, and scores in millionths.
                   Logs, error text, stages, and time and memory use leave only from a dry run,
                   and only if the site's own store marks the data as synthetic.
`report_tables`    The numbers in a report, after suppression, noise and rounding. It uses
                   `report_cohort`, `report_history`, `report_overlap` and `report_precision`.
`report_approval`  A report or an ensemble's scores, once the site's operator has approved them.
`profile`          A file of noisy aggregate counts. The operator shares it; nothing sends it.
`case_definition`  A file with a learned rule. The operator shares it; nothing sends it.

`audit_log` records each request before it is sent, and each exported file before it is written.
The site also tells the server when a run consumes quota, and how long to delay showing each change
of state (`hold_seconds`), since the duration of a hidden run can encode patient data.
"""
