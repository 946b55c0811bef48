name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.10", torch: "torch==2.5.1" } # as on a Jetson
          - { python: "3.14", torch: "torch" } # the newest that every extra has wheels for
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - name: Put the small CPU build of torch in place
        run: |
          python3 -m venv .venv
          .venv/bin/pip install "${{ matrix.torch }}" torchvision --index-url https://download.pytorch.org/whl/cpu
      - run: .ci/run

  core:
    runs-on: ${{ matrix.system }}
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        include:
          - { system: ubuntu-22.04-arm, python: "3.10" } # as on a Jetson
          - { system: ubuntu-24.04-arm, python: "3.14" }
          - system: macos-latest
            python: "3.14"
            # It needs a file system that tells two spellings of an accent apart.
            tests: not as_any_system_spells_it
          - system: windows-latest
            python: "3.14"
            # These need POSIX's links, file names, separators or terminal.
            tests: >-
              not (test_links_bring or test_bad_input or test_output_for_people
              or test_photos_that_are_not_taught or test_the_commands_in_the_refusal
              or test_a_folder_that_could_mean or test_the_demo or test_a_terminal_gets_a_bar)
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - run: python -m pip install ".[serve,video,heic,test]"
      - name: Test the core, without torch
        shell: bash
        env:
          TESTS: ${{ matrix.tests }}
        run: >-
          python -m pytest --numprocesses auto -k "$TESTS"
          tests/model/test_stored_models.py tests/test_learner.py tests/stats/test_unknown.py
          tests/cli/test_app.py tests/cli/test_demo.py tests/cli/test_learn.py
          tests/cli/test_predict.py tests/cli/test_terminal.py
          tests/model/test_merge.py tests/test_names.py
          tests/images/test_folders.py tests/images/test_files.py
          tests/images/test_lists.py tests/images/test_list_formats.py
