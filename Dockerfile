# The two images of compose.yaml: build with --target server or --target worker.
FROM docker:28-cli AS docker-cli

FROM python:3.14-slim AS source
COPY . /usr/src/housecall
WORKDIR /usr/src/housecall
ENV HOUSECALL_HOME=/var/lib/housecall MPLCONFIGDIR=/tmp/matplotlib \
    PIP_NO_CACHE_DIR=1 PYTHONUNBUFFERED=1

FROM source AS server
RUN pip install --constraint constraints.txt ".[server]" tzdata \
    && install -d -o 10001 -g 10001 -m 700 /var/lib/housecall
USER 10001:10001
WORKDIR /var/lib/housecall
CMD ["housecall", "serve", "--host=0.0.0.0"]

# It runs as root: whoever holds the engine's socket is root on the host anyway.
FROM source AS worker
# The extra `atlas` is left out by default, because it adds about 285 MB.
ARG EXTRAS=postgresql
RUN pip install --constraint constraints.txt ".[worker,${EXTRAS}]" tzdata
# To build the bundled models. Without buildx, only the engine needs to reach a registry.
COPY --from=docker-cli /usr/local/bin/docker /usr/local/bin/
WORKDIR /var/lib/housecall
CMD ["housecall", "worker"]
