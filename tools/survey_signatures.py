"""Rewrite the bundled table of ttnn's signatures from the installed ttnn.

usage: python tools/survey_signatures.py
"""

import json

import ttnn

from opvary.ttnn_api.introspection import survey
from opvary.ttnn_api.signatures import TABLE_FILE

if __name__ == "__main__":
    TABLE_FILE.write_text(json.dumps(survey(ttnn), indent=1) + "\n", encoding="utf-8")
