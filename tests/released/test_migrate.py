"""Results and known-failure entries of format 1 mean the same today, however messages are worded."""

import json
import string

import msgspec
import pytest
from stored_runs import case

from opvary.data import migrate
from opvary.data.messages import MESSAGES, render_message
from opvary.data.reason import make_reason
from opvary.data.signature import mask_numbers

GAIN = make_reason("gain", gain=1.5, budget=0.01)
ALIASED = make_reason("aliased", label="the output", other="self")


def without_reasons(outcome, message):
    """Return a result as the first release stored it."""
    raw = json.loads(msgspec.json.encode(case(1, outcome))) | {"message": message}
    del raw["signature"]
    return raw


@pytest.mark.parametrize("kind", migrate._FIRST_WORDING)
def test_a_message_reads_back_as_its_kind(kind):
    fields = {"text": "one; two", "label": "the output", "index": [1, 2]}
    for _, name, spec, _ in string.Formatter().parse(migrate._FIRST_WORDING[kind]):
        if name:
            fields.setdefault(name, 0.25 if spec[-1:] in ("g", "f") else 1234)
    message = render_message([make_reason(kind, **fields)], migrate._FIRST_WORDING)
    result = migrate.upgrade_result(without_reasons("wrong", message))
    assert [reason.kind for reason in result.reasons] == [kind]
    assert mask_numbers(render_message(result.reasons, migrate._FIRST_WORDING)) == mask_numbers(message)


def test_an_upgraded_result_keeps_its_message_and_needs_no_second_upgrade():
    message = "gain 0.9783 (budget 1 ± 0.01), as the hardware's rounding predicts (gain 0.9783); --x mends it"
    result = migrate.upgrade_result(without_reasons("imprecise", message))
    assert [reason.kind for reason in result.reasons] == ["gain", "predicted", "mend"]
    assert result.reasons[0].figures == {"gain": 0.9783, "budget": 0.01}
    assert result.message == message
    assert migrate.decode_result(msgspec.json.encode(result), 1) == result


def test_an_old_crash_has_the_signature_of_a_new_one():
    old = migrate.upgrade_result(without_reasons("crash", "the worker died of SIGABRT at k.py:3: no"))
    new = case(1, "crash", reasons=[make_reason("worker_died", signal="SIGABRT", text=" at k.py:7: no")])
    assert old.signature == new.signature


@pytest.mark.parametrize(
    ("cause", "reasons", "has_size", "matches"),
    [
        ("gain # (budget # ± #)", [GAIN], True, True),
        ("gain 1.2 *", [GAIN], True, True),
        ("*relative L2*", [GAIN], True, False),
        ("gain # (budget # ± #); --fp32-accumulate mends it", [GAIN, make_reason("no_mend")], True, True),
        ("gain # (budget # ± #)", [GAIN, ALIASED], False, True),
        ("gain # (budget # ± #)", [GAIN, ALIASED], True, False),
        ("*stands twice", [make_reason("index_twice")], True, True),
        ("*appears twice", [make_reason("index_twice")], True, False),
        ("*died of SIG????", [make_reason("worker_died", signal="SIGSEGV", text="")], False, True),
    ],
)
def test_a_cause_is_matched_in_the_old_wording(monkeypatch, cause, reasons, has_size, matches):
    for kind in MESSAGES:
        monkeypatch.setitem(MESSAGES, kind, "reworded")
    result = case(1, "wrong", reasons=reasons)
    assert result.message.startswith("reworded")
    assert migrate.cause_matches(cause, result, has_size=has_size) == matches
