name: test
on: [push, pull_request]
permissions:
  contents: read
jobs:
  known-good:
    runs-on: ubuntu-latest
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v4
        with: {fetch-depth: 0}  # a test installs the last release
      - uses: actions/setup-python@v5
        with: {python-version: "3.11"}
      - run: make lint test-ci
  newest:
    runs-on: ubuntu-latest
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with: {python-version: "3.12"}
      - run: make test .venv/installed-cuda CONSTRAINTS=/dev/null
      - run: .venv/bin/pytest tests/train/plan/test_gpu_programs.py -m 'not slow'
