# Pronk on the CPU, with Prometheus and Grafana. compose.gpu.yaml moves it to GPUs.
name: pronk

services:
  pronk:
    build:
      context: ..
      dockerfile: deploy/Dockerfile
      target: cpu
    image: pronk:cpu
    pull_policy: build  # no registry has this image
    command: ${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct} --shutdown-timeout 60 ${ARGS:-}
    stop_grace_period: 90s
    # With no value, each is passed on only if it is set. An empty key would stop the start.
    environment: [PRONK_API_KEY, HF_TOKEN]
    ports: ["127.0.0.1:8000:8000"]
    volumes: ["weights:/cache/weights", "kernels:/cache/kernels"]
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./monitoring/prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - prometheus:/prometheus
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    # Whoever reaches the port may look. There is no account to log in with.
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/pronk.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./monitoring/grafana-datasource.yaml:/etc/grafana/provisioning/datasources/pronk.yaml:ro
      - ./monitoring/grafana-provider.yaml:/etc/grafana/provisioning/dashboards/pronk.yaml:ro
      - ./monitoring/dashboard.json:/etc/grafana/dashboards/pronk.json:ro
    restart: unless-stopped

volumes:
  weights:
  kernels:
  prometheus:
