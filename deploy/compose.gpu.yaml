# docker compose -f deploy/compose.yaml -f deploy/compose.gpu.yaml up
services:
  pronk:
    build:
      target: gpu
    image: pronk:gpu
    shm_size: 8g  # for NCCL
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}
