name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-latest
    # The lab is made of Debian 12's packages. It emulates its guest, so the container needs no privileges.
    container: rust:1-bookworm
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # The tests build the release too.
      - uses: mamba-org/setup-micromamba@v2
      - run: .ci/run

  minimum-rust:
    runs-on: ubuntu-latest
    container: rust:1-bookworm
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
      - run: scripts/setup build
      - run: |
          version=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)
          rustup toolchain install --profile minimal "$version"
          cargo "+$version" check --locked --all-targets --all-features

  # The lab needs x86-64, so this runs what needs no device.
  aarch64:
    runs-on: ubuntu-24.04-arm
    container: rust:1-bookworm
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
      - run: scripts/setup build
      - run: cargo build --locked --all-targets --features cli,tokio
      - run: scripts/loom
