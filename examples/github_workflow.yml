# Copy this to .github/workflows/. It expects `target` and `baseline` in [tool.torchparity] of pyproject.toml.
name: parity

on:
  pull_request:
  schedule:
    - cron: "17 2 * * *"

permissions:
  contents: read

jobs:
  parity:
    runs-on: ubuntu-latest # or a runner that has your device
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install the backend, with torchparity among its test dependencies
        run: pip install ".[test]"
      - name: Keep the trace of PyTorch's samples
        uses: actions/cache@v4
        with:
          path: ~/.cache/torchparity
          key: torchparity-${{ hashFiles('pyproject.toml') }}
      - name: Check a pull request with the baseline's own cases
        if: github.event_name == 'pull_request'
        run: torchparity check
      - name: Explore other cases each night
        if: github.event_name == 'schedule'
        run: torchparity check --seed "$GITHUB_RUN_NUMBER"
      - name: Show the summary
        if: always() && hashFiles('torchparity-out/summary.md') != ''
        run: cat torchparity-out/summary.md >> "$GITHUB_STEP_SUMMARY"
      - name: Keep the report, the JUnit file and the scripts
        if: always()
        uses: actions/upload-artifact@v4
        with:
          name: torchparity
          path: torchparity-out
