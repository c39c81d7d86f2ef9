#!/usr/bin/env bash
# By default PyTorch's idle threads spin, which makes training several times slower on a busy host.
export GOMP_SPINCOUNT=300
exec python "$(dirname "$0")/model.py" train
