# Fairlead with its built-in cloud, on one Docker host. See docs/install.md.

x-container: &container
  image: ${FAIRLEAD_IMAGE:-fairlead:local}
  read_only: true
  cap_drop: [ALL]
  security_opt: [no-new-privileges]
  volumes:
    - secrets:/etc/fairlead/secrets:ro

x-settings: &settings
  FAIRLEAD_LISTEN: 0.0.0.0:7443
  FAIRLEAD_ADMIN_LISTEN: 0.0.0.0:9464
  FAIRLEAD_SECRETS: /etc/fairlead/secrets
  FAIRLEAD_DATABASE: postgres:///postgres?host=/var/run/postgresql&user=postgres
  FAIRLEAD_GATEWAY: gateway:7443
  FAIRLEAD_IPAM: ipam:7443
  FAIRLEAD_LBM: lbm:7443
  FAIRLEAD_FIREWALL: firewall:7443
  FAIRLEAD_HOST: host:7443

# For `docker compose exec host fairlead ...`.
x-client: &client
  FAIRLEAD_ADDRESS: gateway:7443
  FAIRLEAD_SERVER_NAME: fairlead.internal
  FAIRLEAD_CA: /etc/fairlead/secrets/ca.crt
  FAIRLEAD_TOKEN_FILE: /etc/fairlead/secrets/operator.token
  FAIRLEAD_PROJECT: dev

x-health: &health
  test: [CMD, curl, --fail, --silent, --noproxy, "*", "http://127.0.0.1:9464/readyz"]
  interval: 2s
  start_period: 60s

x-service: &service
  <<: *container
  environment: *settings
  healthcheck: *health
  restart: unless-stopped
  stop_grace_period: 25s
  volumes:
    - secrets:/etc/fairlead/secrets:ro
    - postgres-socket:/var/run/postgresql:ro
  depends_on:
    secrets: {condition: service_completed_successfully}
    postgres: {condition: service_healthy}

services:
  # Runs once, and keeps what exists. It also builds the image for the others.
  secrets:
    <<: *container
    build:
      context: .
      dockerfile: deploy/Dockerfile
      args: [BUILDER, BASE]
    command: [secrets, /etc/fairlead/secrets]
    network_mode: none
    volumes:
      - secrets:/etc/fairlead/secrets

  # It has no network, and so needs no password: only those that mount its socket can reach it.
  postgres:
    image: ${POSTGRES_IMAGE:-postgres:17-bookworm}
    network_mode: none
    environment:
      POSTGRES_HOST_AUTH_METHOD: trust
    healthcheck:
      # While the image sets up a new database, it listens on the socket alone.
      test: [CMD, pg_isready, --quiet, --host=127.0.0.1, --username=postgres]
      interval: 2s
      start_period: 60s
    restart: unless-stopped
    volumes:
      - postgres:/var/lib/postgresql/data
      - postgres-socket:/var/run/postgresql

  gateway:
    <<: *service
    command: [serve, gateway]
    ports: ["127.0.0.1:${FAIRLEAD_PORT:-7443}:7443"]

  ipam:
    <<: *service
    command: [serve, ipam]

  lbm:
    <<: *service
    command: [serve, lbm]

  firewall:
    <<: *service
    command: [serve, firewall]

  # Runs once, and keeps what exists.
  project:
    <<: *container
    entrypoint: [sh, -ec]
    command:
      - |
        fairlead get project dev >/dev/null 2>&1 || fairlead apply -f - <<END
        {apiVersion: fairlead.dev/v1, kind: Project, metadata: {name: dev}, spec: {clouds: [host]}}
        END
    environment: *client
    depends_on:
      gateway: {condition: service_healthy}

  # The machines are namespaces inside this container.
  host:
    image: ${FAIRLEAD_IMAGE:-fairlead:local}
    command: [serve, host]
    user: root
    init: true
    cap_add: [NET_ADMIN, SYS_ADMIN]
    security_opt: ["apparmor=unconfined"]
    environment:
      <<: [*settings, *client]
      FAIRLEAD_STATE: /var/lib/fairlead/host
      FAIRLEAD_DEV_DIR: /var/lib/fairlead
    healthcheck: *health
    restart: unless-stopped
    volumes:
      - secrets:/etc/fairlead/secrets:ro
      - host:/var/lib/fairlead
    depends_on:
      project: {condition: service_completed_successfully}

volumes:
  host:
  postgres:
  postgres-socket:
  secrets:
