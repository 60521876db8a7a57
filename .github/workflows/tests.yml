name: tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: constraints.txt
      # The tests start Ray only in a network namespace with loopback alone, and Ubuntu forbids those by default.
      - name: All checks and tests
        if: runner.os == 'Linux'
        run: |
          sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0
          make test
      - name: Portable tests
        if: runner.os != 'Linux'
        run: |
          python -m pip install -c constraints.txt ".[pettingzoo,torch]" psutil pytest pytest-timeout
          python -m pytest -q @tests/portable.txt
