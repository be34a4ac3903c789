# cp .env.example .env, fill in the secrets, then: docker compose up --build
name: graphlathe

x-settings: &settings
  GRAPHLATHE_DATABASE_URL: postgresql://graphlathe:${POSTGRES_PASSWORD:?set it in .env}@postgres:5432/graphlathe
  GRAPHLATHE_BROKER_URL: redis://:${REDIS_PASSWORD:?set it in .env}@redis:6379/0
  GRAPHLATHE_STORAGE_URL: ${GRAPHLATHE_STORAGE_URL:-file:///artifacts}
  # A name without a value is passed on only if .env sets it.
  AWS_ENDPOINT_URL:
  AWS_REGION:
  AWS_DEFAULT_REGION:
  AWS_ACCESS_KEY_ID:
  AWS_SECRET_ACCESS_KEY:
  AWS_SESSION_TOKEN:
  GRAPHLATHE_MAX_UPLOAD_SIZE:
  GRAPHLATHE_PROJECT_QUOTA:
  GRAPHLATHE_MAX_OPEN_UPLOADS:
  GRAPHLATHE_MAX_QUEUED_JOBS:
  GRAPHLATHE_REQUESTS_PER_SECOND:
  GRAPHLATHE_STALL_SECONDS:
  GRAPHLATHE_LIMITS:
  GRAPHLATHE_LIMITS__EXPANDED_BYTES:
  GRAPHLATHE_LIMITS__ENTRIES:
  GRAPHLATHE_LIMITS__GRAPH_BYTES:
  GRAPHLATHE_LIMITS__NODES:
  GRAPHLATHE_LIMITS__NESTING:
  GRAPHLATHE_LIMITS__TENSOR_BYTES:
  GRAPHLATHE_RETENTION_DAYS:
  GRAPHLATHE_JOB_SECONDS:
  GRAPHLATHE_JOB_MEMORY:
  GRAPHLATHE_JOB_DISK:
  GRAPHLATHE_MAX_ATTEMPTS:
  GRAPHLATHE_LEASE_SECONDS:
  GRAPHLATHE_SHUTDOWN_SECONDS:
  GRAPHLATHE_CUSTOM_OPS:
  GRAPHLATHE_SANDBOX:
  GRAPHLATHE_SANDBOX_READ_PATHS:
  GRAPHLATHE_LOG_FORMAT:

x-process: &process
  init: true
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: [no-new-privileges:true]
  stop_grace_period: ${GRAPHLATHE_SHUTDOWN_SECONDS:-20}s20s # The two add up.
  environment: *settings
  depends_on:
    migrate: {condition: service_completed_successfully}
    redis: {condition: service_healthy}
    s3: {condition: service_healthy, required: false}

x-worker: &worker
  <<: *process
  healthcheck:
    # A worker touches this file each time it reaches the database.
    test: [CMD-SHELL, 'find "$$GRAPHLATHE_DATA_DIR/worker-alive" -mmin -2 | grep -q .']
    interval: 30s
    start_period: 60s

services:
  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: graphlathe
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in .env}
    volumes: [postgres:/var/lib/postgresql/data]
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, graphlathe]
      interval: 5s
      retries: 12

  # It only wakes workers, so it has nothing to save.
  redis:
    image: redis:7
    restart: unless-stopped
    command: [redis-server, --save, "", --requirepass, "${REDIS_PASSWORD:?set it in .env}"]
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?set it in .env}
    healthcheck:
      test: [CMD-SHELL, redis-cli ping | grep -q PONG]
      interval: 5s

  migrate:
    <<: *process
    build: {context: ., target: api}
    command: [graphlathe, migrate]
    restart: "no"
    # It alone gets all of .env, so that a misspelled setting stops the start and is named.
    env_file: [{path: .env, required: false}]
    volumes: [artifacts:/artifacts]
    depends_on:
      postgres: {condition: service_healthy}
      s3: {condition: service_healthy, required: false}

  api:
    <<: *process
    build: {context: ., target: api}
    command: [graphlathe, serve, --host, 0.0.0.0, --port, "8000"]
    ports: ["${API_ADDRESS:-127.0.0.1:8000}:8000"]
    environment:
      <<: *settings
      GRAPHLATHE_API_KEY: ${GRAPHLATHE_API_KEY:?set it in .env}
      GRAPHLATHE_METRICS_TOKEN:
      GRAPHLATHE_ROOT_PATH:
      GRAPHLATHE_SECURE_COOKIES:
    volumes: [api:/data, artifacts:/artifacts]
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:8000/readyz')"]
      interval: 10s
      start_period: 30s

  worker:
    <<: *worker
    build: {context: ., target: worker, args: [TORCH_INDEX_URL]}
    command: [graphlathe, worker, --device, cpu]
    volumes: [worker:/data, artifacts:/artifacts, locks:/locks]

  gpu-worker:
    <<: *worker
    profiles: [gpu]
    build: {context: ., target: gpu-worker}
    command: [graphlathe, worker, --device, cuda]
    volumes: [gpu-worker:/data, artifacts:/artifacts, locks:/locks]
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]

  s3:
    profiles: [s3]
    image: chrislusf/seaweedfs:4.18
    restart: unless-stopped
    entrypoint: [sh, -c]
    # Without credentials it would let anyone in. Only its S3 port listens outside the container.
    command:
      - >-
        : "$${AWS_ACCESS_KEY_ID:?set it in .env}" "$${AWS_SECRET_ACCESS_KEY:?set it in .env}";
        exec weed server -dir=/data -ip=127.0.0.1 -master.peers=none -master.telemetry=false
        -master.volumeSizeLimitMB=4096 -volume.max=0 -s3 -s3.ip.bind=0.0.0.0 -s3.port.iceberg=0
    environment: [AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY]
    volumes: [s3:/data]
    healthcheck:
      # This also makes the bucket, the first time.
      test:
        - CMD-SHELL
        - >-
          printf 's3.bucket.create -name graphlathe\n' | weed shell;
          printf 's3.bucket.list\n' | weed shell | grep -q graphlathe
      interval: 10s
      start_period: 60s

volumes:
  postgres:
  artifacts:
  api:
  worker:
  gpu-worker:
  locks:
  s3:
