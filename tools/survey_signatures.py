"""Bundle the signatures of the installed ttnn, as their changes since the last bundled release before it.

Add a new file to `BUNDLED_FILES`. Never change a default in an old one, since ids depend on them.

usage: python tools/survey_signatures.py
"""

import json

import ttnn
from packaging.version import Version

from opvary.ttnn_api.introspection import survey
from opvary.ttnn_api.surveys import BUNDLED_FILES, bundled_surveys, to_file_form

if __name__ == "__main__":
    installed = survey(ttnn)
    version = Version(installed["ttnn"])
    earlier = [bundled for bundled in bundled_surveys() if Version(bundled["ttnn"]) < version]
    if not earlier:
        raise SystemExit(f"ttnn {version} is not newer than the first bundled release")
    path = BUNDLED_FILES[0].with_name(f"signatures-{version}.json")
    path.write_text(json.dumps(to_file_form(installed, earlier[-1]), indent=1) + "\n", encoding="utf-8")
    print(path)
