# Targets: api (no torch), worker (CPU) and gpu-worker. See docs/deployment.md.

FROM python:3.14-slim-bookworm AS wheel
WORKDIR /source
COPY . .
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheel .

# Listed apart from the code, so that a change to the code does not reinstall torch.
FROM python:3.14-slim-bookworm AS requirements
COPY pyproject.toml .
RUN python <<'END'
import pathlib, tomllib
project = tomllib.loads(pathlib.Path("pyproject.toml").read_text())["project"]
extras = project["optional-dependencies"]
service = project["dependencies"] + extras["server"]
lists = {
    "api.txt": [line for line in service if not line.startswith("torch")],
    "worker.txt": [*service, *extras["onnx"], *extras["tflite"], *extras["pte"], "torchvision"],
    "gpu-worker.txt": [*service, *extras["onnx-gpu"], "torchvision"],
}
for name, lines in lists.items():
    pathlib.Path(name).write_text("\n".join(lines))
END

FROM python:3.14-slim-bookworm AS base
ENV PIP_NO_CACHE_DIR=1 PYTHONUNBUFFERED=1 GRAPHLATHE_DATA_DIR=/data GRAPHLATHE_LOCK_DIR=/locks
RUN useradd --uid 10001 graphlathe && install -d -m 700 -o graphlathe /data /artifacts /locks

FROM base AS worker
# AOTInductor compiles C++. Give TORCH_INDEX_URL PyTorch's CPU index for a much smaller image.
ARG TORCH_INDEX_URL=
RUN apt-get update && apt-get install -y --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*
RUN --mount=from=requirements,source=/worker.txt,target=/tmp/requirements.txt \
    pip install ${TORCH_INDEX_URL:+--extra-index-url "$TORCH_INDEX_URL"} -r /tmp/requirements.txt
# The pins of LiteRT's converter clash with ours.
RUN python -m venv /usr/local/litert && /usr/local/litert/bin/pip install --only-binary pydantic-core \
    ${TORCH_INDEX_URL:+--extra-index-url "$TORCH_INDEX_URL"} 'litert-torch==0.10.*' 'jax<0.12'
RUN --mount=from=wheel,source=/wheel,target=/wheel pip install --no-deps /wheel/*.whl
USER 10001
CMD ["graphlathe", "worker"]

# For CUDA, AOTInductor also needs the toolkit, of the major version that torch was built with.
FROM nvidia/cuda:13.0.1-devel-ubuntu24.04 AS gpu-worker
ENV PIP_NO_CACHE_DIR=1 PYTHONUNBUFFERED=1 GRAPHLATHE_DATA_DIR=/data GRAPHLATHE_LOCK_DIR=/locks \
    CUDA_HOME=/usr/local/cuda
RUN useradd --uid 10001 graphlathe && install -d -m 700 -o graphlathe /data /artifacts /locks
# This Ubuntu's own Python is too old.
COPY --from=base /usr/local /usr/local
RUN apt-get update && apt-get install -y --no-install-recommends g++ libffi8 libsqlite3-0 \
    && rm -rf /var/lib/apt/lists/* && ldconfig
RUN --mount=from=requirements,source=/gpu-worker.txt,target=/tmp/requirements.txt \
    pip install -r /tmp/requirements.txt
RUN --mount=from=wheel,source=/wheel,target=/wheel pip install --no-deps /wheel/*.whl
USER 10001
ENTRYPOINT []
CMD ["graphlathe", "worker", "--device", "cuda"]

FROM base AS api
RUN --mount=from=requirements,source=/api.txt,target=/tmp/requirements.txt \
    pip install -r /tmp/requirements.txt
RUN --mount=from=wheel,source=/wheel,target=/wheel pip install --no-deps /wheel/*.whl
USER 10001
EXPOSE 8000
CMD ["graphlathe", "serve", "--host", "0.0.0.0"]
