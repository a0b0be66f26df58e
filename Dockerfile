# docker build --target gpu -t gpudcis:gpu .
# docker build --target cpu -t gpudcis:cpu .
# BASE is a Debian image with Python 3.14 as python3.
ARG BASE=python:3.14-slim-trixie

# pyjpegls has no wheel for Python 3.14, so packages are installed in a stage that has a compiler.
FROM ${BASE} AS builder
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/gpudcis
ENV PATH=/opt/gpudcis/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1

FROM builder AS wheel
# For a network that inspects TLS: the path of its certificates during the build.
ARG PIP_CERT
COPY pyproject.toml README.md /source/
COPY gpudcis /source/gpudcis
RUN pip wheel --no-deps --wheel-dir /wheel /source

FROM builder AS cpu-packages
ARG PIP_CERT
COPY container/requirements-cpu.txt /opt/gpudcis/requirements.txt
RUN pip install --no-deps --requirement /opt/gpudcis/requirements.txt

# CUDA comes from wheels; the host provides only the driver.
FROM builder AS gpu-packages
ARG PIP_CERT
COPY container/requirements-gpu.txt /opt/gpudcis/requirements.txt
RUN pip install --no-deps --requirement /opt/gpudcis/requirements.txt

FROM ${BASE} AS runtime
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates tini \
    && rm -rf /var/lib/apt/lists/* \
    && install -d -m 1777 /data/out /cache \
    && install -d /data/in
ENV PATH=/opt/gpudcis/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 LANG=C.UTF-8
COPY --chmod=755 container/entrypoint.sh /usr/local/bin/entrypoint
COPY --chmod=644 configs/watch.yaml /etc/gpudcis.yaml
WORKDIR /data
VOLUME /cache
HEALTHCHECK --interval=60s --timeout=30s --start-period=120s CMD ["gpudcis", "status", "/data/out", "--health"]
ENTRYPOINT ["tini", "--", "entrypoint"]

FROM runtime AS cpu
COPY --from=cpu-packages /opt/gpudcis /opt/gpudcis
COPY --from=wheel /wheel /opt/gpudcis/wheel
RUN pip install --no-deps /opt/gpudcis/wheel/*.whl && pip check
ENV GPUDCIS_DEVICE=cpu
USER 10001:10001

FROM runtime AS gpu
COPY --from=gpu-packages /opt/gpudcis /opt/gpudcis
COPY --from=wheel /wheel /opt/gpudcis/wheel
RUN pip install --no-deps /opt/gpudcis/wheel/*.whl && pip check
ENV GPUDCIS_DEVICE=cuda NVIDIA_DRIVER_CAPABILITIES=compute,utility,video
USER 10001:10001
