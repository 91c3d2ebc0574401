# The daemon, two stock vLLM containers on GPU 0, Prometheus and Grafana. See docs/compose.md.
name: gpuledger

x-engine: &engine
  image: vllm/vllm-openai:${VLLM_TAG:-v0.30.0}
  # The daemon publishes this launcher, so the image needs no change. After a reboot Docker starts
  # containers in any order, hence the long wait for the daemon. A restart gets its memory back.
  entrypoint: [python3, /run/gpuledger/gpuledger.pyz, run, --connect-timeout, 60s, --keep-room, 5m]
  # The socket's group, for an image that does not run as root or that drops its capabilities.
  group_add: ["10127"]
  environment:
    HF_TOKEN:
  volumes:
    - run:/run/gpuledger:ro
    - cache:/root/.cache
  shm_size: 2gb
  depends_on:
    # On the very first start, the launcher exists only once the daemon is healthy.
    gpuledger: {condition: service_healthy, required: false}
  deploy:
    resources:
      reservations:
        devices:
          - {driver: nvidia, device_ids: ["${GPU:-0}"], capabilities: [gpu]}
  healthcheck:
    test:
      - CMD
      - python3
      - -c
      - >-
        import http.client; c = http.client.HTTPConnection("127.0.0.1", 8000);
        c.request("GET", "/health"); raise SystemExit(c.getresponse().status != 200)
    interval: 10s
    timeout: 10s
    # Allows 30 minutes, the turn timeout, for this start and for each start queued ahead of it.
    start_period: 60m
  stop_grace_period: 60s
  restart: unless-stopped

services:
  gpuledger:
    build: {context: ../.., dockerfile: deploy/Dockerfile}
    # These let the daemon name the processes and containers that use a GPU.
    pid: host
    cgroup: host
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    volumes:
      - run:/run/gpuledger
      - state:/var/lib/gpuledger
    tmpfs: [/tmp]
    ports: ["127.0.0.1:10127:10127"]
    deploy:
      resources:
        limits: {memory: 512M}
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu, utility]}
    restart: unless-stopped

  chat:
    <<: *engine
    command: >-
      --name chat --
      vllm serve Qwen/Qwen3-0.6B --gpu-memory-utilization 0.35 --max-model-len 8192
    ports: ["127.0.0.1:8001:8000"]

  coder:
    <<: *engine
    command: >-
      --name coder --
      vllm serve Qwen/Qwen2.5-Coder-0.5B-Instruct --gpu-memory-utilization 0.25 --max-model-len 8192
    ports: ["127.0.0.1:8002:8000"]

  prometheus:
    image: prom/prometheus:v3.5.0
    command: [--config.file=/etc/prometheus/prometheus.yml, --storage.tsdb.path=/prometheus]
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro,z
      - ../prometheus/gpuledger.rules.yml:/etc/prometheus/gpuledger.rules.yml:ro,z
      - prometheus:/prometheus
    ports: ["127.0.0.1:9090:9090"]
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    # Anonymous read-only access. There is no account with a default password.
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /var/lib/grafana/dashboards/node.json
    volumes:
      - ../../grafana/provisioning:/etc/grafana/provisioning:ro,z
      - ../../grafana/dashboards:/var/lib/grafana/dashboards:ro,z
    ports: ["127.0.0.1:3000:3000"]
    restart: unless-stopped

volumes:
  # On disk, so that an engine that comes up first after a reboot finds the launcher.
  run:
  state:
  cache:
  prometheus:
