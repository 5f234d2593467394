# Builds both images and serves a request from each, on the CPU. It publishes nothing.
name: image

on:
  push:
    branches: [main]
  pull_request:
    paths: [deploy/Dockerfile, "deploy/requirements-*.txt", .dockerignore, pyproject.toml, .github/workflows/image.yaml]

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        target: [cpu, gpu]
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: Make room for CUDA
        if: matrix.target == 'gpu'
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - name: Build
        run: docker build --file deploy/Dockerfile --target ${{ matrix.target }} --tag pronk .
      - name: Serve
        run: |
          docker run --detach --name pronk --publish 127.0.0.1:8000:8000 --user 12345 --read-only --tmpfs /tmp \
            pronk HuggingFaceTB/SmolLM2-135M-Instruct --device cpu
          timeout 300 sh -c 'until docker inspect -f "{{.State.Health.Status}}" pronk | grep -qx healthy; do sleep 2; done'
          curl --fail-with-body 127.0.0.1:8000/v1/chat/completions \
            --data '{"messages": [{"role": "user", "content": "What is the capital of France?"}], "temperature": 0}' |
            grep Paris
          docker stop --time 30 pronk
          test "$(docker wait pronk)" = 0
      - name: Show the log
        if: failure()
        run: docker logs pronk
