name: Set up
description: Installs the harness, with its models and library versions kept between runs.
inputs:
  cache:
    description: A name for this job's own cache.
    required: true
runs:
  using: composite
  steps:
    - uses: actions/setup-python@v5
      with:
        python-version: "3.11"
        cache: pip
        cache-dependency-path: constraints.txt
    - uses: actions/cache@v4
      with:
        path: |
          ~/.cache/huggingface
          ~/.cache/model-harness
        # A cache is never overwritten, so each run saves its own and starts from the last.
        key: models-${{ inputs.cache }}-${{ github.run_id }}
        restore-keys: models-${{ inputs.cache }}-
    - run: make install && .venv/bin/harness cache --prune --older-than 14
      shell: bash
