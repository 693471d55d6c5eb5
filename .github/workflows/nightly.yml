name: Nightly

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  list:
    runs-on: ubuntu-latest
    outputs:
      jobs: ${{ steps.list.outputs.jobs }}
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/set-up
        with:
          cache: list
      # Without its runner, a self-hosted job would wait a day and hold up the report.
      - id: list
        env:
          SELF_HOSTED: ${{ vars.SELF_HOSTED == 'true' }}
        run: |
          .venv/bin/harness matrix --file matrix.toml --list-jobs > all.json
          runs='env.SELF_HOSTED == "true" or (.runner | index("self-hosted") | not)'
          echo "jobs=$(jq -c "map(select($runs))" all.json)" >> "$GITHUB_OUTPUT"
          jq -r ".[] | select($runs | not) | \"Not run: \(.job). Set the variable SELF_HOSTED to true.\"" all.json \
            >> "$GITHUB_STEP_SUMMARY"

  run:
    needs: list
    name: ${{ matrix.job }}
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(needs.list.outputs.jobs) }}
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/set-up
        with:
          cache: ${{ matrix.job }}
      - run: make nightly
        env:
          JOB: ${{ matrix.job }}
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: job-${{ matrix.job }}
          path: reports/nightly

  report:
    needs: run
    if: ${{ !cancelled() }}
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/set-up
        with:
          cache: report
      - uses: actions/download-artifact@v4
        with:
          pattern: job-*
          path: reports/jobs
      - uses: actions/cache/restore@v4
        with:
          path: reports/nightly
          key: nightly-${{ github.run_id }}
          restore-keys: nightly-
      - run: |
          against=()
          if [ -d reports/nightly ]; then
            mv reports/nightly reports/previous
            against=(--against reports/previous)
          fi
          mapfile -t reports < <(find reports/jobs -name report.json)
          .venv/bin/harness report "${reports[@]}" "${against[@]}" --report-dir reports/nightly
      - if: always()
        run: cat reports/nightly/summary.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/cache/save@v4
        if: always()
        with:
          path: reports/nightly
          key: nightly-${{ github.run_id }}
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: report
          path: reports/nightly
      - name: A job that left no report must not read as a pass
        if: needs.run.result != 'success'
        run: |
          echo "A job failed, so this report may lack its cells." >> "$GITHUB_STEP_SUMMARY"
          exit 1
