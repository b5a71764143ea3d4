# docs/deploying.md says how to build and run it.
FROM python:3.11-slim-bookworm

# The CPU kernel and Triton's launcher are compiled at the first start. The base image has Python's headers.
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*

# cpu, or one of PyTorch's CUDA builds, such as cu130.
ARG TORCH_BUILD=cpu
WORKDIR /src
COPY . .
RUN pip install --no-cache-dir uv \
    && uv pip install --system --no-cache --compile-bytecode --torch-backend "$TORCH_BUILD" \
        --constraint constraints.txt '.[grpc,redis]'

RUN useradd --uid 1000 --create-home --home-dir /data foveal
USER 1000
WORKDIR /data
ENV HF_HOME=/data/huggingface FOVEAL_CACHE_DIR=/data/foveal
VOLUME /data
EXPOSE 8000
HEALTHCHECK --start-period=30m --interval=20s --retries=4 \
    CMD ["python", "-c", "import urllib.request as r; r.build_opener(r.ProxyHandler({})).open('http://127.0.0.1:8000/health')"]
ENTRYPOINT ["foveal", "serve", "--host", "0.0.0.0"]
