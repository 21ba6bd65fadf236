"""What `explore` and `triage` share: the mutator, the reducer, and the running of their cases."""
