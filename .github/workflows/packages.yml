# Builds and tests on each system itself what `./dev dist` builds for all of them on Linux.
name: Packages

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  sources:
    name: The sdist, and the sources of libraries
    runs-on: ubuntu-24.04
    container: debian:trixie
    steps:
      - run: apt-get update && apt-get install --yes --no-install-recommends ca-certificates dpkg-dev git pipx
      - uses: actions/checkout@v5
      - run: pipx run build --sdist
      - run: python3 -c 'from tools.platforms import library_sources; library_sources()'
      - run: tar --create --gzip --file sources.tar.gz --directory .dev sources
      - uses: actions/upload-artifact@v4
        with: {name: sources, path: sources.tar.gz}
      - uses: actions/upload-artifact@v4
        with: {name: sdist, path: dist}

  packages:
    name: ${{ matrix.platform }}
    needs: sources
    runs-on: ${{ matrix.runner }}
    strategy:
      fail-fast: false
      matrix:
        include:
          - {platform: linux-x86_64, runner: ubuntu-24.04}
          - {platform: linux-aarch64, runner: ubuntu-24.04-arm}
          - {platform: windows-x86_64, runner: windows-2025}
          - {platform: macos-arm64, runner: macos-26}
    env:
      PLATFORM: ${{ matrix.platform }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-java@v5
        with: {distribution: temurin, java-version: "17"}
      - uses: actions/download-artifact@v5
        with: {name: sources}
      - run: tar --extract --file sources.tar.gz
      - name: Build and test the wheels, as pyproject.toml says
        uses: pypa/cibuildwheel@v3.2.1
        with: {output-dir: dist}
      - name: Pack the command, the library and the headers
        run: |
          wheel=$(basename dist/*-abi3-*.whl)
          tree=${wheel%%-cp*}-$PLATFORM
          unzip -q "dist/$wheel" -d wheel
          mkdir "$tree"
          mv wheel/pumice/{bin,include,lib,share} "$tree"
          "$tree/bin/pumice" run examples/digits/model.onnx --input examples/digits/seven.npy --device cpu | grep -F '[7]'
          if [[ $PLATFORM == windows-* ]]; then 7z a "dist/$tree.zip" "$tree"; else tar -czf "dist/$tree.tar.gz" "$tree"; fi
          mkdir -p "jar/native/$PLATFORM"
          find "$tree" \( -name '*.so' -o -name '*.dylib' -o -name '*.dll' \) -exec cp {} "jar/native/$PLATFORM" \;
          cp -R "$tree/share/pumice/licenses" jar
      - uses: actions/upload-artifact@v4
        with: {name: "packages-${{ matrix.platform }}", path: dist}
      - uses: actions/upload-artifact@v4
        with: {name: "jar-parts-${{ matrix.platform }}", path: jar}

  jar:
    name: The jar, on ${{ matrix.runner }}
    needs: packages
    runs-on: ${{ matrix.runner }}
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm, windows-2025, macos-26]
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-java@v5
        with: {distribution: temurin, java-version: "17"}
      - uses: actions/download-artifact@v5
        with: {pattern: "jar-parts-*", merge-multiple: true, path: jar}
      - run: >-
          mvn --batch-mode --file java package -Dmaven.test.skip
          -Dpumice.natives=../jar/native -Dpumice.licenses=../jar/licenses
      - run: java --class-path "$(echo java/target/pumice-*[0-9].jar)" examples/Classify.java examples/digits/model.onnx cpu
      - if: matrix.runner == 'ubuntu-24.04'
        uses: actions/upload-artifact@v4
        with: {name: jar, path: java/target/*.jar}
