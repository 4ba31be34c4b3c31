# One gateway with Postgres, an OpenTelemetry collector and Prometheus. docs/deploy.md has the steps.
name: sandgate

services:
  gateway:
    image: sandgate
    build:
      context: ../..
      dockerfile: deploy/Dockerfile
    environment:
      DATABASE_URL: postgres://sandgate:${POSTGRES_PASSWORD:?set it in .env}@postgres/sandgate
      SANDGATE_KEYS: ${SANDGATE_KEYS:?set it in .env}
      ADMIN_TOKEN: ${ADMIN_TOKEN:?set it in .env}
      E2B_API_KEY: ${E2B_API_KEY:?set it in .env}
    volumes:
      - ./gateway:/etc/sandgate:ro
      - ca:/var/lib/sandgate
    ports:
      - 127.0.0.1:8700:8700
      - 127.0.0.1:8702:8702
    read_only: true
    cap_drop: [ALL]
    security_opt: [no-new-privileges:true]
    stop_grace_period: 40s
    restart: unless-stopped
    depends_on:
      postgres:
        condition: service_healthy

  postgres:
    image: postgres:17
    environment:
      POSTGRES_USER: sandgate
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in .env}
    volumes:
      - postgres:/var/lib/postgresql/data
    healthcheck:
      # Over TCP, because the server that sets the database up listens only on its socket.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=sandgate]
      interval: 2s
      retries: 30
    restart: unless-stopped

  collector:
    image: otel/opentelemetry-collector:0.120.0
    volumes:
      - ./collector.yaml:/etc/otelcol/config.yaml:ro
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    volumes:
      - ./prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ../monitoring/alerts.yaml:/etc/prometheus/alerts.yaml:ro
    ports:
      - 127.0.0.1:9090:9090
    restart: unless-stopped

volumes:
  ca:
  postgres:
