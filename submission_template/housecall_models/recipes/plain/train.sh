#!/usr/bin/env bash
exec python "$(dirname "$0")/model.py" train
