# The daemon's image. From the repository's root: docker build -f deploy/Dockerfile .
# It holds no torch and no CUDA: the container runtime brings the driver's own NVML.

# The launcher carries this Python's bytecode, so it starts fastest on the same Python version.
ARG BASE=python:3.12-slim

FROM $BASE AS build
COPY . /src
RUN python -m venv --without-pip /opt/gpuledger \
    && pip --python /opt/gpuledger/bin/python install --no-cache-dir /src
# A copy of this Python, which the daemon publishes for engines' images that have none.
RUN /opt/gpuledger/bin/python -m gpuledger.daemon.portable

FROM $BASE
# A new volume takes its owner and mode from these folders.
RUN groupadd --gid 10127 gpuledger \
    && useradd --uid 10127 --gid 10127 --no-create-home --shell /usr/sbin/nologin gpuledger \
    && install -d -o 10127 -g 10127 -m 755 /run/gpuledger \
    && install -d -o 10127 -g 10127 -m 700 /var/lib/gpuledger
COPY --from=build /opt/gpuledger /opt/gpuledger
ENV PATH=/opt/gpuledger/bin:$PATH \
    GPULEDGER_LISTEN=0.0.0.0:10127 \
    NVIDIA_DRIVER_CAPABILITIES=utility
# The socket belongs to this group.
USER 10127:10127
EXPOSE 10127
# The check uses the Unix socket, so it does not depend on NVML, the TCP address or a proxy.
HEALTHCHECK --interval=10s --timeout=10s --start-period=60s \
    CMD ["python", "-c", "from gpuledger.client import Client; Client(patience_seconds=0).status()"]
ENTRYPOINT ["gpuledger"]
CMD ["serve"]
