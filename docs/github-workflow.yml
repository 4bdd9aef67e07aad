# Copy this to .github/workflows/voice-agent.yml in your agent's repository. It assumes that voicerig is a
# dependency of that project, and that the suite sets `agent.command` or the agent's URL.
name: Voice agent

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

# One run at a time per branch: concurrent runs would overwrite each other's history.
concurrency: voice-agent-${{ github.ref }}

env:
  SUITE: suite.yaml
  RIG_HOME: .rig
  RIG_CACHE: ~/.cache/voicerig

jobs:
  calls:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false

      - uses: astral-sh/setup-uv@v7

      - run: uv sync --locked

      - name: Restore the models and the caller's speech
        id: models
        uses: actions/cache/restore@v5
        with:
          path: ${{ env.RIG_CACHE }}
          key: rig-models-${{ runner.os }}-${{ hashFiles('uv.lock', env.SUITE) }}
          restore-keys: rig-models-${{ runner.os }}-

      # A pull request reads main's history and does not add to it.
      - name: Restore the history
        id: history
        uses: actions/cache/restore@v5
        with:
          path: ${{ env.RIG_HOME }}/rig.db*
          key: rig-history-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: rig-history-

      # This step fails only if no run was made. The gate step handles failed calls.
      - name: Call the agent
        run: |
          uv run rig run "$SUITE" --json results/run.json --junit results/junit.xml \
            --markdown results/summary.md || test -f results/run.json
        # env:
        #   TWILIO_AUTH_TOKEN: ${{ secrets.TWILIO_AUTH_TOKEN }}   # set each ${…} of the suite here and in the gate step

      - name: Show the summary
        if: always() && hashFiles('results/summary.md') != ''
        run: cat results/summary.md >> "$GITHUB_STEP_SUMMARY"

      # Separate save steps, because actions/cache does not save after a failed job.
      - name: Save the history
        if: always() && hashFiles('results/run.json') != ''
        uses: actions/cache/save@v5
        with:
          path: ${{ env.RIG_HOME }}/rig.db*
          key: ${{ steps.history.outputs.cache-primary-key }}

      - name: Save the models and the caller's speech
        if: steps.models.outputs.cache-hit != 'true'
        uses: actions/cache/save@v5
        with:
          path: ${{ env.RIG_CACHE }}
          key: ${{ steps.models.outputs.cache-primary-key }}

      - name: Upload the results and the recordings
        if: always()
        uses: actions/upload-artifact@v5
        with:
          name: voice-agent
          path: |
            results
            ${{ env.RIG_HOME }}/runs
          include-hidden-files: true
          overwrite: true
          retention-days: 14

      - name: May this ship?
        run: uv run rig gate "$SUITE"

  # A separate job, so that the code under test never has a write token. Forks get no write token.
  comment:
    needs: calls
    if: ${{ !cancelled() && github.event.pull_request.head.repo.full_name == github.repository }}
    runs-on: ubuntu-latest
    permissions:
      pull-requests: write
    steps:
      - uses: actions/download-artifact@v5
        with:
          name: voice-agent

      - run: gh pr comment "$PULL_REQUEST" --body-file results/summary.md --edit-last --create-if-none
        env:
          GH_TOKEN: ${{ github.token }}
          PULL_REQUEST: ${{ github.event.pull_request.html_url }}

  # Add a deploy job here, with `needs: calls`.
