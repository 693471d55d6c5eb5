name: Tests

on: [push, pull_request]

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/set-up
        with:
          cache: tests
      # As root, so that the two-host test can make its network namespaces.
      - run: sudo --preserve-env env "PATH=$PATH" .ci/run
      - if: always()
        run: sudo chown -R "$USER" . ~/.cache
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: report
          path: reports/latest
