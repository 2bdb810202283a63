name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-24.04
    # Debian has the Bazel rules that the C++ tests are built with. The tests that lose the head
    # make network namespaces, and Ray keeps its objects in shared memory.
    container:
      image: python:3.11-bookworm
      options: --init --privileged --shm-size=8g
    timeout-minutes: 240
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # The release checks build the last release.
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      # It fetches Bazel, and the other versions of Python.
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      # tests/unit/test_manifests.py validates deploy/kubernetes against these, or else skips.
      - uses: actions/checkout@v4
        with:
          repository: ray-project/kuberay
          ref: v1.6.0
          path: build/kuberay
          sparse-checkout: ray-operator/config/crd/bases
          persist-credentials: false
      - run: |
          crds=$GITHUB_WORKSPACE/build/kuberay/ray-operator/config/crd/bases
          ls "$crds/ray.io_rayclusters.yaml" "$crds/ray.io_rayservices.yaml"
          echo "KUBERAY_CRDS=$crds" >>"$GITHUB_ENV"
      - run: .ci/run ${{ github.ref_type == 'tag' && '--all' || '' }}

  wheels:
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v4
      - run: pipx run 'cibuildwheel~=3.0' --output-dir wheelhouse
      - uses: actions/upload-artifact@v4
        with:
          name: wheels-${{ matrix.runner }}
          path: wheelhouse/*.whl
