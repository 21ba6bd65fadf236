"""A model's final output against that of float32 torch."""

import torch

from opvary.impact.answer import Agreement, Choices
from opvary.impact.examples import Example, Model, Outputs
from opvary.verdict.figures import differs, measure

_TOP = 5


def joined(outputs: Outputs) -> torch.Tensor:
    return torch.cat([tensor.flatten().float() for step in outputs for tensor in step])


def pcc_of(got: Outputs, expected: Outputs) -> float | None:
    return _closeness(got, expected).pcc


def _closeness(got: Outputs, expected: Outputs) -> Agreement:
    if [[it.shape for it in step] for step in got] != [[it.shape for it in step] for step in expected]:
        return Agreement(fault="has another shape")
    ours, theirs = joined(got), joined(expected)
    finite = ours.isfinite() & theirs.isfinite()
    if differs(ours[~finite], theirs[~finite]).any():
        return Agreement(fault="has NaN or inf in the wrong place")
    figures = measure(ours[finite], theirs[finite])
    return Agreement(pcc=figures.pcc, rel_l2=figures.rel_l2)


def agreement(got: Outputs, expected: Outputs, model: Model, example: Example) -> Agreement:
    found, first = _closeness(got, expected), expected[0][0]
    if not (example.has_scores and 0 < first.ndim <= 3 and first.shape[-1] > 1 and first.is_floating_point()):
        return found
    if found.fault:
        found.top1_agrees = False
        return found
    ours, theirs = (
        torch.cat([step[0].reshape(-1, first.shape[-1]) for step in it]) for it in (got, expected)
    )
    chosen, wanted = ours.argmax(-1), theirs.argmax(-1)
    found.top1 = float((chosen == wanted).float().mean())
    if first.shape[-1] > _TOP:
        best, wanted_best = ours.topk(_TOP).indices, theirs.topk(_TOP).indices
        found.top5 = float((best[:, :, None] == wanted_best[:, None]).any(-1).float().mean())
    if example.generates:
        chosen, wanted = chosen[-example.steps :], wanted[-example.steps :]
        found.divergence = _divergence(ours, theirs)
        found.prefill_pcc = pcc_of(got[:1], expected[:1])
        found.decode_pcc = pcc_of(got[1:], expected[1:]) if example.steps > 1 else None
    found.top1_agrees = torch.equal(chosen, wanted)
    place = int((chosen != wanted).int().argmax())
    pair = int(wanted[place]), int(chosen[place])
    found.top = Choices(place, *pair, *map(model.subject.name_of, pair))
    found.first_different_token = place if example.generates and not found.top1_agrees else None
    return found


def _divergence(ours: torch.Tensor, theirs: torch.Tensor) -> float:
    total = 0.0
    for got, expected in zip(ours, theirs, strict=True):
        wanted = expected.double().log_softmax(-1)
        total += float((wanted.exp() * (wanted - got.double().log_softmax(-1))).nansum())
    return max(total / len(ours), 0.0)
