"""The validation that `data check`, `data split` and `data release` share.

`service.ExportValidator` runs the checks of the other modules, which return findings.
The rules are in docs/reference/validation.md.
"""
