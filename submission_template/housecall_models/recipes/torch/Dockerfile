ARG BASE_IMAGE=python:3.14-slim
FROM ${BASE_IMAGE}

# Runs have no network access, so install all packages here. Copy the code afterwards, so that
# rebuilds reuse this layer.
COPY requirements.txt /app/requirements.txt
RUN pip install --no-cache-dir -r /app/requirements.txt

# On Linux the default wheel includes several GB of CUDA libraries. For a CPU-only image, set
# TORCH_INDEX to an index of PyTorch's CPU wheels, or BASE_IMAGE to an image with this version.
ARG TORCH_INDEX
RUN pip install --no-cache-dir ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} torch==2.16.0

COPY . /app
WORKDIR /app
