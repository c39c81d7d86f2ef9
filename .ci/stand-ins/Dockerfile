# Stand-ins for the official images that compose.yaml names, made from Debian's packages, since
# no image registry may be in reach. They honour what compose.yaml uses of the real ones.
FROM scratch AS docker-cli
COPY docker /usr/local/bin/docker

FROM python:3.14-slim AS packages
RUN mkdir -p /etc/postgresql-common \
    && echo 'create_main_cluster = false' >/etc/postgresql-common/createcluster.conf \
    && apt-get update -qq \
    && DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends \
        -o Dpkg::Options::=--force-confold -o Dpkg::Options::=--force-unsafe-io \
        postgresql redis-server >/dev/null

FROM packages AS redis
WORKDIR /data
USER redis

FROM packages AS postgres
COPY start-postgres /usr/local/bin/
RUN install -d -o postgres -m 700 /var/lib/postgresql/data
USER postgres
STOPSIGNAL SIGINT
CMD ["start-postgres"]
