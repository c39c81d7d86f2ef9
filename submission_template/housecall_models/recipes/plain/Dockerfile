ARG BASE_IMAGE=python:3.14-slim
FROM ${BASE_IMAGE}

# Runs have no network access, so install all packages here. Copy the code afterwards, so that
# rebuilds reuse this layer.
COPY requirements.txt /app/requirements.txt
RUN pip install --no-cache-dir -r /app/requirements.txt

COPY . /app
WORKDIR /app
