# From the repository's root: docker build -f deploy/Dockerfile --target gpu -t pronk:gpu .
# Each target has the Python and the torch that Pronk is tested with on that device.
# Debian drops old versions from its archive, so its packages cannot be pinned.
# hadolint global ignore=DL3008
ARG CPU_BASE=python:3.11-slim-bookworm
ARG GPU_BASE=python:3.12-slim-bookworm

FROM ${CPU_BASE} AS wheel
WORKDIR /source
COPY . .
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheel .


FROM ${CPU_BASE} AS cpu-packages
# PyPI's torch comes with gigabytes of CUDA. The lock takes torch's CPU build from here.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
COPY deploy/requirements-cpu.txt /
RUN python -m venv /opt/pronk \
    && PIP_EXTRA_INDEX_URL="$TORCH_INDEX" /opt/pronk/bin/pip install --no-cache-dir --no-deps -r /requirements-cpu.txt


FROM ${GPU_BASE} AS gpu-packages
COPY deploy/requirements-gpu.txt /
RUN python -m venv /opt/pronk \
    && /opt/pronk/bin/pip install --no-cache-dir --no-deps -r /requirements-gpu.txt


FROM ${CPU_BASE} AS cpu
RUN apt-get update \
    && apt-get install -y --no-install-recommends tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --create-home pronk \
    && install -d -m 1777 /cache/weights /cache/kernels
COPY --from=cpu-packages /opt/pronk /opt/pronk
ENV PATH=/opt/pronk/bin:$PATH \
    HF_HOME=/cache/weights \
    TRITON_CACHE_DIR=/cache/kernels
COPY --from=wheel /wheel /wheel
RUN pip install --no-cache-dir --no-deps /wheel/*.whl && pip check
USER 10001:10001
VOLUME /cache/weights /cache/kernels
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=5s --start-period=30m CMD ["python", "-c", \
    "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8000); c.request('GET', '/health'); assert c.getresponse().status == 200"]
# tini passes signals to the server alone, which drains before it ends its ranks.
ENTRYPOINT ["tini", "--", "pronk", "serve", "--host", "0.0.0.0", "--device", "cpu"]
CMD ["--help"]


# Last, so that it is the default. Torch's wheels hold CUDA, and the container runtime mounts the driver.
FROM ${GPU_BASE} AS gpu
# Triton builds its launchers with gcc at run time, against the base's Python headers. NCCL loads libibverbs for RDMA.
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc ibverbs-providers libc6-dev libibverbs1 tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --create-home pronk \
    && install -d -m 1777 /cache/weights /cache/kernels
COPY --from=gpu-packages /opt/pronk /opt/pronk
# Some runtimes mount the driver in /usr/local/nvidia, and do not tell the linker.
ENV PATH=/opt/pronk/bin:$PATH:/usr/local/nvidia/bin \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    HF_HOME=/cache/weights \
    TRITON_CACHE_DIR=/cache/kernels
COPY --from=wheel /wheel /wheel
RUN pip install --no-cache-dir --no-deps /wheel/*.whl && pip check
USER 10001:10001
VOLUME /cache/weights /cache/kernels
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=5s --start-period=2h CMD ["python", "-c", \
    "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8000); c.request('GET', '/health'); assert c.getresponse().status == 200"]
# With no usable GPU this fails, where `auto` would load a large model into host memory.
ENTRYPOINT ["tini", "--", "pronk", "serve", "--host", "0.0.0.0", "--device", "cuda"]
CMD ["--help"]
