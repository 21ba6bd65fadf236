# Runs a sample of the zoo on the simulator, in shards, and fails if anything regressed since last night.
name: Nightly

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: nightly-${{ github.ref }}

env:
  OPVARY_HOME: ${{ github.workspace }}/.opvary-home
  TORCH_INDEX: https://download.pytorch.org/whl/cpu

jobs:
  shard:
    runs-on: ubuntu-24.04
    timeout-minutes: 330
    strategy:
      fail-fast: false
      matrix:
        shard: [1, 2, 3, 4]
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"
      - run: pip install --no-deps --index-url "$TORCH_INDEX" torch && pip install --constraint constraints.txt .
      - name: Restore the compiler, the simulator and the compiled kernels
        uses: actions/cache/restore@v6
        with:
          path: ${{ env.OPVARY_HOME }}
          key: home-${{ hashFiles('constraints.txt') }}-${{ matrix.shard }}-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: home-${{ hashFiles('constraints.txt') }}-${{ matrix.shard }}-
      - name: Install the simulator that matches the ttnn of constraints.txt
        run: opvary setup
        env:
          GITHUB_TOKEN: ${{ github.token }}
      - name: Run this shard
        timeout-minutes: 300 # less than the job's, so that what finished is still uploaded
        env:
          SHARD: ${{ matrix.shard }}/${{ strategy.job-total }}
          RUN: shards/${{ matrix.shard }}
        run: |
          known=()
          if [ -f known-failures.yaml ]; then known=(--known known-failures.yaml); fi
          # Status 1 is failed cases. The diff decides whether they are news.
          opvary run --target sim --variations zoo --sample 3 -n 2 -q "${known[@]}" \
            --shard "$SHARD" --report-dir "$RUN" || [ $? -eq 1 ]
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v7
        with:
          name: shard-${{ matrix.shard }}
          path: shards/
          overwrite: true
          retention-days: 7
      - if: ${{ !cancelled() }}
        uses: actions/cache/save@v6
        with:
          path: ${{ env.OPVARY_HOME }}
          key: home-${{ hashFiles('constraints.txt') }}-${{ matrix.shard }}-${{ github.run_id }}-${{ github.run_attempt }}

  report:
    needs: shard
    if: ${{ !cancelled() }}
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    env:
      TONIGHT: nights/night-${{ github.run_number }}
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"
      - run: pip install --no-deps --index-url "$TORCH_INDEX" torch && pip install --constraint constraints.txt .
      - uses: actions/download-artifact@v8
        with:
          pattern: shard-*
          path: shards
          merge-multiple: true
      - name: Restore earlier nights
        uses: actions/cache/restore@v6
        with:
          path: nights
          key: nights-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: nights-
      - name: Merge the shards
        id: merge
        run: opvary merge shards -o "$TONIGHT" --force
      - name: Compare with last night
        if: ${{ !cancelled() }} # a lost shard does not void the others
        run: |
          last=$(find nights -mindepth 1 -maxdepth 1 ! -path "$TONIGHT" | sort -V | tail -n 1)
          status=0
          if [ -n "$last" ]; then
            opvary diff "$last" "$TONIGHT" --markdown >> "$GITHUB_STEP_SUMMARY" || status=$?
            opvary report "$TONIGHT" --against nights
          else
            echo "There is no earlier night to compare with." >> "$GITHUB_STEP_SUMMARY"
          fi
          opvary report "$TONIGHT" --tables-only -o tables.md > /dev/null
          { echo; cat tables.md; } >> "$GITHUB_STEP_SUMMARY"
          exit "$status"
      - name: Review the known failures
        if: ${{ !cancelled() && hashFiles('known-failures.yaml') != '' }}
        run: opvary known "$TONIGHT" --check known-failures.yaml
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v7
        with:
          name: nightly
          path: ${{ env.TONIGHT }}
          overwrite: true
      # Only a whole night is kept: the cases that a cut one lacks would have nothing to regress from.
      - name: Keep the last 30 nights
        if: ${{ !cancelled() && steps.merge.outcome == 'success' }}
        run: find nights -mindepth 1 -maxdepth 1 | sort -V | head -n -30 | xargs -r rm -r
      - if: ${{ !cancelled() && steps.merge.outcome == 'success' }}
        uses: actions/cache/save@v6
        with:
          path: nights
          key: nights-${{ github.run_id }}-${{ github.run_attempt }}
