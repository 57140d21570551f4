# Builds and tests the wheels, as [tool.cibuildwheel] in pyproject.toml says. A tag also drafts a release that holds them.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheels:
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm, macos-15]
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v6
      # A build with CUDA 12 runs on drivers for 12 and 13. NVIDIA's wheels have no nvcc before 13, and conda-forge has.
      - if: runner.os == 'Linux'
        id: cuda
        uses: mamba-org/setup-micromamba@v2
        with:
          environment-name: cuda
          create-args: --channel conda-forge cuda-nvcc-impl=12.9 cuda-cudart-static=12.9
          init-shell: none
      - uses: pypa/cibuildwheel@v4.4.0
        env:
          CIBW_CONTAINER_ENGINE: "docker; create_args: --volume=${{ steps.cuda.outputs.environment-path }}:/opt/cuda:ro"
      - uses: actions/upload-artifact@v6
        with:
          name: wheels-${{ matrix.runner }}
          path: wheelhouse/*.whl

  source:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v6
      - run: pipx run build --sdist
      - uses: actions/upload-artifact@v6
        with:
          name: source
          path: dist/*.tar.gz

  draft:
    if: github.ref_type == 'tag'
    needs: [wheels, source]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v6
        with:
          path: dist
          merge-multiple: true
      - run: gh release create "$GITHUB_REF_NAME" dist/* --draft --verify-tag --repo "$GITHUB_REPOSITORY"
        env:
          GH_TOKEN: ${{ github.token }}
