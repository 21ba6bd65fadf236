import os

from fork_server import fork_supervisors

# Many tests read what a nested pytest prints, and these variables change that. Under CI, it repeats each failure.
for name in ("CI", "BUILD_NUMBER", "FORCE_COLOR", "PY_COLORS"):
    os.environ.pop(name, None)

fork_supervisors()
