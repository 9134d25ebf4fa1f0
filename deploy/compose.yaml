# The platform with two workers:
#   POSTGRES_PASSWORD=... REDIS_PASSWORD=... DDS_PROJECT=/srv/dds \
#     docker compose -f deploy/compose.yaml up
# Use passwords of letters and digits, since they go into URLs. User 1000 must own the project.
# Your config's variables go into its .env, and the inbox and the spool are under its var/.
name: dds

x-dds: &dds
  build: ..
  restart: unless-stopped
  stop_grace_period: 30s
  environment:
    DDS_DATABASE_URL: postgresql://dds:${POSTGRES_PASSWORD:?}@postgres/dds
    DDS_BROKER_URL: redis://:${REDIS_PASSWORD:?}@redis:6379/0
  volumes: ["${DDS_PROJECT:?}:/project"]
  depends_on:
    postgres: {condition: service_healthy}
    redis: {condition: service_started}

services:
  platform:
    <<: *dds
    ports: ["127.0.0.1:3000:3000"]

  worker:
    <<: *dds
    command: [dds, worker]
    # A worker finishes its runs first. Keep this above the longest run.
    stop_grace_period: 6h
    deploy: {replicas: 2}

  postgres:
    image: postgres:17
    restart: unless-stopped
    command: [postgres, -c, max_connections=200, -c, max_wal_size=4GB]
    environment:
      POSTGRES_USER: dds
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?}
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      test: [CMD, pg_isready, -h, 127.0.0.1, -U, dds]
      interval: 2s
      retries: 30

  redis:
    image: redis:7
    restart: unless-stopped
    command: [redis-server, --requirepass, "${REDIS_PASSWORD:?}"]

volumes:
  postgres:
