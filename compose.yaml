# A server, PostgreSQL, Redis and a worker for the site named local. See docs/guides/server.md.
#
#   docker compose up --build --wait
#   docker compose --profile gpu up --build --wait
#
# Settings go in server.env and worker.env beside this file, one HOUSECALL_* variable a line.
name: housecall

x-service: &service
  restart: unless-stopped
  security_opt: [no-new-privileges:true]
  logging:
    driver: json-file
    options: {max-size: 20m, max-file: "5"}

x-check: &check
  interval: 3s
  timeout: 10s
  retries: 5
  start_period: 3m

# Runs once at each start, and changes nothing that is already right.
x-setup: &setup
  image: ${COMPOSE_PROJECT_NAME}-server
  pull_policy: never
  user: root
  read_only: true
  tmpfs: [/tmp]

x-worker-environment: &worker-environment
  HOUSECALL_CONFIG: /secrets/housecall.toml
  HOUSECALL_SERVER_URL: http://server:8000
  HOUSECALL_LOG_FORMAT: json

x-worker: &worker
  <<: *service
  image: ${COMPOSE_PROJECT_NAME}-worker
  env_file: [{path: worker.env, required: false}]
  # To see the memory of entries, and files that they hold open after deleting them.
  pid: host
  cap_add: [SYS_PTRACE]
  volumes:
    - ${DOCKER_SOCKET:-/var/run/docker.sock}:/var/run/docker.sock
    - ${SITE_FOLDER:-site}:/var/lib/housecall
    - worker-secrets:/secrets:ro
  networks: [site]
  stop_grace_period: 1m
  depends_on:
    enrol: {condition: service_completed_successfully}
  healthcheck:
    <<: *check
    test: find site/worker-$$HOUSECALL_WORKER_NAME.alive -mmin -1 | grep -q .

services:
  # Makes the passwords. Each service's volume gets only those that the service needs.
  secrets:
    <<: *setup
    command: [python, -m, housecall_cli.compose, secrets]
    network_mode: none
    volumes:
      - postgres-secrets:/secrets/postgres
      - redis-secrets:/secrets/redis
      - server-secrets:/secrets/server

  postgres:
    <<: *service
    # A major version cannot open another version's volume. docs/guides/server.md has the steps.
    image: postgres:17
    environment:
      # From version 18 the default is outside the volume.
      PGDATA: /var/lib/postgresql/data
      POSTGRES_USER: housecall
      POSTGRES_PASSWORD_FILE: /secrets/password
    volumes:
      - postgres:/var/lib/postgresql/data
      - postgres-secrets:/secrets:ro
    networks: [database]
    depends_on:
      secrets: {condition: service_completed_successfully}
    healthcheck:
      <<: *check
      test: pg_isready --host=127.0.0.1 --username=housecall

  # It carries only wake-up calls, so it keeps nothing.
  redis:
    <<: *service
    image: redis:7
    command: [redis-server, /secrets/redis.conf]
    volumes:
      - redis-secrets:/secrets:ro
    tmpfs: [/data]
    networks: [site]
    depends_on:
      secrets: {condition: service_completed_successfully}
    healthcheck:
      <<: *check
      test: REDISCLI_AUTH=$$(cat /secrets/password) redis-cli ping | grep -q PONG

  # It faces the internet, so it has no Docker socket and no patient data.
  server:
    <<: *service
    image: ${COMPOSE_PROJECT_NAME}-server
    build:
      context: .
      target: server
      network: ${HOUSECALL_BUILD_NETWORK:-default}
    env_file: [{path: server.env, required: false}]
    environment:
      HOUSECALL_CONFIG: /secrets/housecall.toml
      HOUSECALL_LOG_FORMAT: json
    ports: ["127.0.0.1:${PORT:-8000}:8000"]
    read_only: true
    cap_drop: [ALL]
    tmpfs: [/tmp]
    volumes:
      - server:/var/lib/housecall
      - server-secrets:/secrets:ro
    networks: [outside, database, site]
    depends_on:
      postgres: {condition: service_healthy}
      redis: {condition: service_healthy}
    healthcheck:
      <<: *check
      test: python -c 'import urllib.request as web; web.urlopen("http://127.0.0.1:8000/health")'

  # Gives the workers the site's token, or the dry-run token if worker.env has HOUSECALL_TAKES=dry.
  enrol:
    <<: *setup
    command: [python, -m, housecall_cli.compose, enrol]
    env_file: [{path: worker.env, required: false}]
    environment:
      HOUSECALL_CONFIG: /secrets/server/housecall.toml
      HOUSECALL_HOME: /tmp
    volumes:
      - server-secrets:/secrets/server:ro
      - worker-secrets:/secrets/worker
    networks: [database]
    depends_on:
      server: {condition: service_healthy}

  worker:
    <<: *worker
    build:
      context: .
      target: worker
      args: {EXTRAS: "${WORKER_EXTRAS:-postgresql}"}
      network: ${HOUSECALL_BUILD_NETWORK:-default}
    environment:
      <<: *worker-environment
      HOUSECALL_WORKER_NAME: cpu
      HOUSECALL_GPUS: none

  gpu-worker:
    <<: *worker
    profiles: [gpu]
    pull_policy: never
    environment:
      <<: *worker-environment
      HOUSECALL_WORKER_NAME: gpu
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu, utility]}

networks:
  outside:
  database: {internal: true}
  site: {internal: true}

volumes:
  postgres:
  server:
  site:
  postgres-secrets:
  redis-secrets:
  server-secrets:
  worker-secrets:
