name: CI
on: [push, pull_request]
permissions:
  contents: read
jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0  # the tests update projects of earlier releases
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install the CPU build of torch, and Open MPI
        run: |
          python -m venv .venv
          .venv/bin/pip install torch -c ./*project_slug*/constraints.txt --index-url https://download.pytorch.org/whl/cpu
          sudo apt-get update && sudo apt-get install -y openmpi-bin
      - run: .ci/run
