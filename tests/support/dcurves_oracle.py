# /// script
# dependencies = ["dcurves==1.1.7"]
# ///
"""Prints the net benefits that dcurves computes, for the labels, scores and thresholds on stdin.

`uv run` gives this script an environment of its own, because dcurves would hold pandas at 2.3.
"""

import json
import sys

import pandas as pd
from dcurves import dca

inputs = json.load(sys.stdin)
curves = dca(
    data=pd.DataFrame({"label": inputs["labels"], "score": inputs["scores"]}),
    outcome="label",
    modelnames=["score"],
    thresholds=inputs["thresholds"],
)
print(json.dumps({name: list(rows["net_benefit"]) for name, rows in curves.groupby("model")}))
