"""Work on stored runs: score tables, the page, diffs and known failures. Nothing here imports torch."""
