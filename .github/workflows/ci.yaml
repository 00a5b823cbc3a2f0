# Runs the tests on each change. On a tag such as v0.2.0, it also publishes the release.
name: CI

on:
  pull_request:
  push:
    branches: [main]
    tags: ["v*"]

permissions:
  contents: read

env:
  RUSTUP_TOOLCHAIN: "1.95"

jobs:
  # The real nodes of .ci/run need cgroup v1, which these runners lack.
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    env:
      CARGO_INCREMENTAL: "0"
      CARGO_PROFILE_DEV_DEBUG: "false"
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --component clippy,rustfmt
      - run: sudo apt-get update
      - run: make lint test

  build:
    if: github.ref_type == 'tag'
    strategy:
      matrix:
        include:
          - {platform: linux-amd64, runner: ubuntu-24.04, target: x86_64-unknown-linux-gnu}
          - {platform: linux-arm64, runner: ubuntu-24.04-arm, target: aarch64-unknown-linux-gnu}
          - {platform: darwin-amd64, runner: macos-15, target: x86_64-apple-darwin}
          - {platform: darwin-arm64, runner: macos-15, target: aarch64-apple-darwin}
    runs-on: ${{ matrix.runner }}
    env:
      TARGET: ${{ matrix.target }}
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --target "$TARGET"
      - if: runner.os == 'Linux'
        run: make static
      - if: runner.os == 'macOS'
        run: cargo build --locked --release --target "$TARGET" -p kubectl-spread
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.platform }}
          if-no-files-found: error
          path: |
            target/${{ matrix.target }}/release/kubectl-spread
            target/${{ matrix.target }}/release/spread-controller
            target/${{ matrix.target }}/release/spread-webhook

  publish:
    needs: [test, build]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
      packages: write
    env:
      GH_TOKEN: ${{ github.token }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          path: built
      - name: Name the release
        run: |
          version=$(sed -n 's/^appVersion: //p' charts/workload-spread/Chart.yaml)
          if [ "$GITHUB_REF_NAME" != "v$version" ]; then
            echo "The tag $GITHUB_REF_NAME is not the chart's appVersion, $version" >&2
            exit 1
          fi
          {
            echo "VERSION=$version"
            echo "IMAGE=ghcr.io/${GITHUB_REPOSITORY,,}"
            echo "DOWNLOADS=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY/releases/download/$GITHUB_REF_NAME"
          } >>"$GITHUB_ENV"
      - name: Pack
        run: |
          chmod +x built/*/*
          release/pack.sh built/linux-amd64 linux-arm64=built/linux-arm64 \
            darwin-amd64=built/darwin-amd64 darwin-arm64=built/darwin-arm64
      - name: Publish the image
        run: |
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
          skopeo copy "oci-archive:dist/workload-spread-$VERSION.oci.tar" "docker://$IMAGE:$VERSION-amd64"
          skopeo copy "oci-archive:dist/workload-spread-$VERSION-arm64.oci.tar" "docker://$IMAGE:$VERSION-arm64"
          docker buildx imagetools create --tag "$IMAGE:$VERSION" "$IMAGE:$VERSION-amd64" "$IMAGE:$VERSION-arm64"
      - name: Publish the chart
        run: |
          helm registry login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
          helm push "dist/workload-spread-$VERSION.tgz" "oci://${IMAGE%/*}/charts"
      - name: Publish the downloads
        run: gh release create "$GITHUB_REF_NAME" --notes-file CHANGELOG.md dist/*
