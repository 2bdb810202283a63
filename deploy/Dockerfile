# Ray's image with ray-pg-resize added. docs/reference/kubernetes.md says how it has been checked.
#
# From the repository's root: docker build --file deploy/Dockerfile --tag ray-pg-resize:local .

ARG RAY_VERSION=2.61.0
ARG RAY_VARIANT=py311-gpu

FROM rayproject/ray:${RAY_VERSION}-${RAY_VARIANT} AS base

# Building on the same image gives a wheel for its Python and its C++ library.
FROM base AS wheel
# This stage is thrown away.
# hadolint ignore=DL3002
USER 0
# Ray's CPU images have no compiler. Its version follows the image's Ubuntu, so it is not pinned.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/*
WORKDIR /source
COPY . .
RUN python -m pip wheel --no-cache-dir --no-deps --wheel-dir /wheel .

# This runs as Ray's user, who owns the image's Python.
FROM base
ARG RAY_VERSION
# Elastic training needs "serve,torch".
ARG EXTRAS=serve
# Naming Ray's version makes pip fail on an unsupported one, which it would otherwise replace.
RUN --mount=from=wheel,source=/wheel,target=/wheel \
    python -m pip install --no-cache-dir "ray==${RAY_VERSION}" "$(echo /wheel/*.whl)[${EXTRAS}]" \
    && python -c "import ray_pg_resize._core"
# rayservice.yaml deploys one of these.
COPY --chown=1000:100 examples /home/ray/examples
