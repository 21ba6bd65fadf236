"""One module for each subcommand. Heavy imports stay inside `run`, so that `--help` is quick."""
