# From the checkout's root:  docker build -f deploy/Dockerfile -t podtune .
# This image has not been built. Its copies and its pip install were replayed in a virtual environment.
# The cuda extra brings NVIDIA's libraries, and the host brings the driver, so the base needs neither.
FROM python:3.11-slim

# NCCL loads these to use InfiniBand or RoCE, and falls back to plain sockets without them.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ibverbs-providers libibverbs1 \
    && rm -rf /var/lib/apt/lists/*

# For a driver before 580, put cuda12 in place of cuda. For a TPU, tpu. Add wandb or mlflow to log there.
ARG EXTRAS=cuda,k8s,s3

# Each part is named, so that no run, data set or key in the checkout gets into the image.
WORKDIR /source
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY configs configs
COPY data data
COPY model model
COPY podtune podtune
COPY train train
RUN pip install --no-cache-dir --constraint constraints.txt ".[${EXTRAS}]"

# GKE mounts the driver there.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
WORKDIR /job
# With no shell in between, SIGTERM reaches podtune, which saves and exits with 75.
ENTRYPOINT ["podtune"]
