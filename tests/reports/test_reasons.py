"""A failure is data, and the messages of released runs read back into it."""

import json
import string

import pytest
from harness import ROOT, call, tensor

from opvary.result import Result, because, reason
from opvary.result.cause import cause_of, masked
from opvary.result.reason import RELEASED_WORDING, read_released, say


def example(kind):
    fields = {name: spec for _, name, spec, _ in string.Formatter().parse(RELEASED_WORDING[kind]) if name}
    given = {"text": "one; two", "label": "the output", "index": [1, 2]}
    return because(
        kind,
        **{name: given.get(name, 0.25 if spec[-1:] in ("g", "f") else 1234) for name, spec in fields.items()},
    )


@pytest.mark.parametrize("kind", RELEASED_WORDING)
def test_a_released_message_reads_back_as_its_kind(kind):
    message = say([example(kind)], RELEASED_WORDING)
    assert [it.kind for it in read_released(message)] == [kind]
    assert masked(say(read_released(message), RELEASED_WORDING)) == masked(message)


def test_released_runs_keep_their_causes():
    lines = (ROOT / "tests/released/b87aa93/faulty/results.jsonl").read_text().splitlines()
    messages = [message for line in lines if (message := json.loads(line)["message"])]
    assert [[it.kind for it in read_released(message)] for message in messages] == [
        ["gain", "rel_l2", "worst"],
        ["gain", "rel_l2", "worst"],
        ["gain", "predicted", "mend"],
    ]
    assert read_released(messages[0])[0].figures == {"gain": 1.0301, "budget": 0.01}


def test_rewording_a_message_leaves_its_cause(monkeypatch):
    monkeypatch.setitem(reason.WORDING, "gain", "everything is {gain} times too large")
    reasons = [because("gain", gain=1.5, budget=0.01)]
    result = Result.of(call("relu", self=tensor(2)), "model", "wrong", reasons=reasons)
    assert result.message == "everything is 1.5 times too large"
    assert cause_of(result).text == "gain # (budget # ± #)"
