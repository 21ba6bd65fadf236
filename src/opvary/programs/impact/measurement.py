"""Measures a model's errors: at its output, in each layer, and each layer's share of the final error."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import msgspec
import torch
from torch.autograd.graph import GradientEdge

from opvary.capture.dispatch import is_dense, tensors_of
from opvary.data.result import FAILING
from opvary.data.tensor import Values
from opvary.errors import UserError
from opvary.inputs.generator import generate
from opvary.ops import record_of
from opvary.ops.cost import cost, multiply_adds
from opvary.programs.impact.answer import Agreement, HostCall, InputComparison, Layer, TopChoice
from opvary.programs.impact.model import CallSite, Example, LayerCall, LoadedModel, ModelPass, Outputs
from opvary.programs.impact.plans import Plan, Workload
from opvary.programs.impact.run_folder import ResultLog, severity
from opvary.programs.impact.substitution import Bfloat16Pass, DevicePass, KernelRunner, Listener, Substitution
from opvary.progress import ProgressMeter
from opvary.verdict.metrics import differs, measure

_TOP_K = 5
_SUMS, _SIGN_ROWS = 1021, 128  # a prime, so that the columns of a real tensor fall into different sums
_MASKED = 1e30  # a value beyond this only hides something from a softmax
_MAX_GRADIENT_ELEMENTS = 2**24  # held at a time; more take another backward pass


def _concatenate(outputs: Outputs) -> torch.Tensor:
    return torch.cat([tensor.flatten().float() for step in outputs for tensor in step])


def _shapes(outputs: Outputs) -> list[list[torch.Size]]:
    return [[tensor.shape for tensor in step] for step in outputs]


def _output_metrics(got: Outputs, expected: Outputs) -> Agreement:
    if _shapes(got) != _shapes(expected):
        return Agreement(fault="has another shape")
    actual, reference = _concatenate(got), _concatenate(expected)
    finite = actual.isfinite() & reference.isfinite()
    if differs(actual[~finite], reference[~finite]).any():
        return Agreement(fault="has NaN or inf in the wrong place")
    metrics = measure(actual[finite], reference[finite])
    return Agreement(pcc=metrics.pcc, rel_l2=metrics.rel_l2)


def _scores(outputs: Outputs) -> torch.Tensor:
    """Return the rows of scores. A NaN becomes the lowest, since it would be the top class of every pass."""
    scores = torch.cat([step[0].reshape(-1, step[0].shape[-1]) for step in outputs])
    return scores.masked_fill(scores.isnan(), -math.inf)


def compare_outputs(got: Outputs, expected: Outputs, model: LoadedModel, example: Example) -> Agreement:
    """Compare a pass's final output with float32 torch's, including the classes or tokens that it picks."""
    agreement, first = _output_metrics(got, expected), expected[0][0]
    are_labels = not (first.is_floating_point() or first.is_complex())
    are_scores = first.is_floating_point() and example.has_scores and 0 < first.ndim <= 3
    if not (are_labels or (are_scores and first.shape[-1] > 1)):
        return agreement
    if agreement.fault:
        agreement.top1_agrees = False
        return agreement
    if are_labels:  # the model has already picked its classes
        chosen, wanted = (
            torch.cat([labels.flatten().long() for labels in run[0]]) for run in (got, expected)
        )
        agreement.top1 = float((chosen == wanted).float().mean())
    else:
        scores, reference = _scores(got), _scores(expected)
        chosen, wanted = scores.argmax(-1), reference.argmax(-1)
        agreement.top1 = float((chosen == wanted).float().mean())
        if first.shape[-1] > _TOP_K:
            best, wanted_best = scores.topk(_TOP_K).indices, reference.topk(_TOP_K).indices
            agreement.top5 = float((best[:, :, None] == wanted_best[:, None]).any(-1).float().mean())
        if example.generates:
            chosen, wanted = chosen[-example.steps :], wanted[-example.steps :]
            agreement.divergence = _kl_divergence(scores, reference)
            agreement.prefill_pcc = _output_metrics(got[:1], expected[:1]).pcc
            agreement.decode_pcc = _output_metrics(got[1:], expected[1:]).pcc if example.steps > 1 else None
    agreement.top1_agrees = torch.equal(chosen, wanted)
    place = int((chosen != wanted).int().argmax())
    classes = int(wanted[place]), int(chosen[place])
    agreement.top = TopChoice(place, *classes, *map(model.subject.name_of, classes))
    if example.generates and not agreement.top1_agrees:
        agreement.first_different_token = place
    return agreement


def _kl_divergence(logits: torch.Tensor, reference: torch.Tensor) -> float:
    total = 0.0
    for got, expected in zip(logits, reference, strict=True):
        log_expected = expected.double().log_softmax(-1)
        total += float((log_expected.exp() * (log_expected - got.double().log_softmax(-1))).nansum())
    return max(total / len(logits), 0.0)


def random_projection(tensor: torch.Tensor) -> torch.Tensor:
    """Reduce a tensor to at most 1,021 numbers, so that a pass need not keep its activations.

    Each element is added, with a fixed random sign, to one of the sums. That preserves distances to about
    2 %, however few elements carry them, unless those lie a multiple of 1,021 apart. Masked values count as 0.
    """
    flat = tensor.detach().reshape(-1).float()
    sums = _signed_sums(flat)
    return sums if sums.abs().max() < _MASKED else _signed_sums(flat.masked_fill(flat <= -_MASKED, 0))


@cache
def _signs() -> torch.Tensor:
    return generate(Values("choice", (-1, 1)), (_SUMS * _SIGN_ROWS,), torch.float32, "sketch")  # the seed


def _signed_sums(flat: torch.Tensor) -> torch.Tensor:
    """Add each element, with its fixed random sign, to one of `_SUMS` sums."""
    if len(flat) <= _SUMS:
        return flat.clone()
    signs, sums = _signs(), torch.zeros(_SUMS)
    for number, chunk in enumerate(flat.split(len(signs))):
        signed = chunk * signs[: len(chunk)]
        whole_rows = len(signed) - len(signed) % _SUMS
        chunk_sums = signed[:whole_rows].view(-1, _SUMS).sum(0)
        chunk_sums[: len(signed) - whole_rows] += signed[whole_rows:]
        sums.addcmul_(chunk_sums, signs[number % _SIGN_ROWS * _SUMS :][:_SUMS])
    return sums


def _first_output(call: LayerCall) -> torch.Tensor | None:
    outputs = filter(is_dense, tensors_of(call.outputs))
    return next((output for output in outputs if output.numel() and not output.is_complex()), None)


class _Float32Pass(ModelPass):
    """Runs the model in torch, and keeps a projection of each layer's output."""

    def __init__(self) -> None:
        super().__init__()
        self.projections: dict[CallSite, torch.Tensor] = {}

    def on_call(self, call: LayerCall) -> Any:
        result, output = call.run(), _first_output(call)
        if output is not None and not call.is_view and record_of(str(call.op)).kind != "uninitialized":
            self.projections[call.site] = random_projection(output)
        return result


class NoGradients(Exception):
    """Autograd cannot follow this model."""


@dataclass(frozen=True)
class _TrackedOutput:
    site: CallSite
    index: int
    edge: GradientEdge
    size: int
    select: Callable[[torch.Tensor], torch.Tensor]  # takes the output's gradient out of the edge's


class GradientPass(ModelPass):
    """A float32 pass that finds how a small change in a layer's output moves the model's output."""

    def __init__(
        self,
        model: LoadedModel,
        example: Example,
        track: Callable[[LayerCall], bool],
        steps: int | None = None,
    ) -> None:
        """Run the pass. `track` sees each call before it runs, and selects it. Raises `NoGradients`."""
        super().__init__()
        self._track = track
        self._pending: LayerCall | None = None
        self._outputs: list[_TrackedOutput] = []
        parameters = model.module.parameters()
        frozen = [weight for weight in parameters if weight.is_floating_point() and not weight.requires_grad]
        try:
            for parameter in frozen:
                parameter.requires_grad_(True)
            outputs = model.run(example, self, steps=steps, gradients=True)
        except UserError as error:
            raise NoGradients(str(error)) from None
        finally:
            for parameter in frozen:
                parameter.requires_grad_(False)
        self._record_pending()
        self.final = torch.cat([tensor.flatten() for step in outputs for tensor in step])
        if not self.final.requires_grad:
            raise NoGradients("its output has no gradient")

    def on_call(self, call: LayerCall) -> Any:
        self._record_pending()
        is_tracked = self._track(call)
        result = call.run()
        self._pending = call if is_tracked else None
        return result

    def _record_pending(self) -> None:
        """Record the previous call's outputs, which autograd links only after that call has returned."""
        call, self._pending = self._pending, None
        if call is None:
            return
        for index, output in enumerate(call.outputs):
            if not (isinstance(output, torch.Tensor) and is_dense(output)):
                continue
            # Autograd treats a write through a view as a step of the tensor behind it.
            base = output._base if output._base is not None and call.op._schema.is_mutable else output
            if base.grad_fn is not None:
                edge = GradientEdge(base.grad_fn, base.output_nr)
                self._outputs.append(
                    _TrackedOutput(call.site, index, edge, base.numel(), _gradient_selector(output, base))
                )

    def gradients(self, directions: torch.Tensor) -> Iterator[tuple[CallSite, int, torch.Tensor]]:
        """Yield each tracked output's site, index and gradients, of shape [directions, elements]."""
        for outputs in self._batches(len(directions)):
            edges = [output.edge for output in outputs]
            collected: list[list[torch.Tensor]] = [[] for _ in outputs]
            for direction in directions:
                try:
                    gradients = torch.autograd.grad(
                        self.final, edges, direction, retain_graph=True, allow_unused=True
                    )
                except RuntimeError as error:
                    raise NoGradients(str(error).partition("\n")[0]) from None
                for rows, output, gradient in zip(collected, outputs, gradients, strict=True):
                    if gradient is not None:
                        rows.append(output.select(gradient).flatten().bfloat16())
            for output in outputs:
                if rows := collected.pop(0):
                    yield output.site, output.index, torch.stack(rows)

    def _batches(self, directions: int) -> Iterator[list[_TrackedOutput]]:
        """Yield the tracked outputs in batches whose gradients fit in `_MAX_GRADIENT_ELEMENTS`."""
        batch: list[_TrackedOutput] = []
        elements = 0
        for output in self._outputs:
            if batch and elements + output.size * directions > _MAX_GRADIENT_ELEMENTS:
                yield batch
                batch, elements = [], 0
            batch.append(output)
            elements += output.size * directions
        if batch:
            yield batch


def _gradient_selector(view: torch.Tensor, base: torch.Tensor) -> Callable[[torch.Tensor], torch.Tensor]:
    """Return a function that takes the view's gradient out of its base's."""
    if view is base:
        return lambda gradient: gradient
    outer = base.shape, base.stride()
    inner = view.shape, view.stride(), view.storage_offset() - base.storage_offset()
    return lambda gradient: torch.empty_strided(*outer).copy_(gradient).as_strided(*inner)


_LayerKey = tuple[str | None, str]  # the phase and the layer's name


def _layer_key(site: CallSite, example: Example) -> _LayerKey:
    if not example.generates:
        return None, site.layer
    return ("decode" if site.step else "prefill"), site.layer


class LayerLog:
    """Adds up the calls of all inputs and steps into one record for each layer."""

    def __init__(self) -> None:
        self.calls = 0
        self._layers: dict[_LayerKey, Layer] = {}
        self._host_calls: dict[tuple[str, str], HostCall] = {}
        self._squares: dict[tuple[_LayerKey, str], list[float]] = defaultdict(lambda: [0.0, 0.0])

    def add_call(self, key: _LayerKey, substitution: Substitution, results: ResultLog) -> None:
        """Add a call to its layer, which keeps the worst result. Save the call if that is a failure."""
        result = substitution.result
        assert result is not None
        self.calls += 1
        phase, name = key
        results.add(name, result)
        computes_nothing = substitution.call.is_view or record_of(result.op).kind == "uninitialized"
        if computes_nothing and result.outcome == "pass":
            return
        layer = self._layers.setdefault(key, Layer(name=name, op=result.op, phase=phase))
        if not layer.calls or severity(result) > severity(layer):
            for attribute in ("outcome", "message", "id", "pcc", "gain", "rel_l2"):
                setattr(layer, attribute, getattr(result, attribute))
            if result.outcome in FAILING:
                saved = results.save_failure(name, substitution.converted, result)
                layer.id, layer.saved, layer.command = saved.id, str(saved.path), saved.command
        layer.calls += 1
        if substitution.on_host:
            layer.host_calls += 1
            self.add_host_call(HostCall(name, result.op, 1, result.outcome, result.message))

    def add_host_call(self, call: HostCall) -> None:
        first = self._host_calls.setdefault((call.layer, call.outcome), call)
        if first is not call:
            first.calls += call.calls

    def add_distance(self, key: _LayerKey, metric: str, got: torch.Tensor, expected: torch.Tensor) -> None:
        """Add to the squared error and norm from which `layers` computes this relative metric."""
        squares = self._squares[key, metric]
        squares[0] += float((got - expected).double().square().sum())
        squares[1] += float(expected.double().square().sum())

    def add_share(self, key: _LayerKey, share: float) -> None:
        if (layer := self._layers.get(key)) and math.isfinite(share):
            layer.share = (layer.share or 0) + share

    def host_calls(self) -> list[HostCall]:
        return list(self._host_calls.values())

    def layers(self) -> list[Layer]:
        """Return the layers in the order of their calls."""
        for (key, metric), (error, expected) in self._squares.items():
            if key in self._layers and expected and math.isfinite(error / expected):
                setattr(self._layers[key], metric, math.sqrt(error / expected))
        return list(self._layers.values())


@dataclass
class Baseline:
    """What one input gives without the device."""

    example: Example
    expected: Outputs
    projections: dict[CallSite, torch.Tensor]  # of each layer's output in float32
    bfloat16: Agreement = field(default_factory=Agreement)
    work: float = 0  # of a pass on the device
    workloads: dict[str, Workload] = field(default_factory=dict)


@dataclass(frozen=True)
class JudgedPass:
    """A pass on the device, with a verdict on every call."""

    compared: InputComparison
    outputs: Outputs
    errors: dict[CallSite, dict[int, torch.Tensor]]  # each call's own error, by output index


class ErrorMeter:
    """Runs passes over one model, and records what they show about its layers in `log`."""

    def __init__(self, model: LoadedModel, kernels: KernelRunner, progress: ProgressMeter) -> None:
        self.model, self.kernels, self.progress = model, kernels, progress
        self.log = LayerLog()
        self.work = 0.0  # done on the device so far

    def baseline(self, example: Example) -> Baseline:
        """Run an input in float32, and with bfloat16 rounding alone."""
        float32 = _Float32Pass()
        baseline = Baseline(example, self.model.run(example, float32), float32.projections)
        converter, values = self.kernels.converter, _concatenate(baseline.expected)
        if values.numel() and not values.isfinite().any():
            raise UserError(
                f"{self.model.name}: in float32 torch, the output for {example.name} is all NaN or inf, "
                "so there is nothing to compare with. Check the weights and the input"
            )

        def record(substitution: Substitution) -> None:
            call, variation = substitution.call, substitution.converted.variation
            self._add_distance(baseline, call, "accumulated_in_bfloat16")
            if not (call.is_view and converter.is_weight(call.arguments.get("self"))):
                baseline.work += cost(variation)
            if record_of(str(call.op)).work and not variation.incomplete:
                self._add_workload(baseline.workloads, substitution)

        rounded = self.model.run(example, Bfloat16Pass(converter, record))
        baseline.bfloat16 = compare_outputs(rounded, baseline.expected, self.model, example)
        return baseline

    def pcc(self, baseline: Baseline, plan: Plan | None) -> float | None:
        """Run an input on the device without judging its calls, and return the output's PCC."""
        outputs, _ = self._run_on_device(baseline, plan, None)
        return _output_metrics(outputs, baseline.expected).pcc

    def judged_pass(self, baseline: Baseline, plan: Plan | None, results: ResultLog) -> JudgedPass:
        """Run an input on the device, and record the verdict on each call."""
        example, errors = baseline.example, {}

        def record(substitution: Substitution) -> None:
            call = substitution.call
            self.log.add_call(_layer_key(call.site, example), substitution, results)
            self._add_distance(baseline, call, "accumulated")
            if substitution.errors:
                errors[call.site] = substitution.errors

        outputs, device_pass = self._run_on_device(baseline, plan, record)
        for site in device_pass.higher_order_calls:
            reason = "a higher-order op: the calls inside it are not seen"
            self.log.add_host_call(HostCall(site.layer, "higher_order", 1, "no_kernel", reason))
        metrics = msgspec.structs.asdict(compare_outputs(outputs, baseline.expected, self.model, example))
        tokens = example.steps if example.generates else None
        compared = InputComparison(name=example.name, tokens=tokens, bfloat16=baseline.bfloat16, **metrics)
        if example.generates:
            self._add_texts(baseline, plan, compared)
        return JudgedPass(compared, outputs, errors)

    def _add_texts(self, baseline: Baseline, plan: Plan | None, compared: InputComparison) -> None:
        """Record the text that float32 generates, and the one that the device does."""

        def text_of(outputs: Outputs) -> str | None:
            return self.model.subject.text_of([int(step[0][0, -1].argmax()) for step in outputs])

        compared.expected_text = text_of(baseline.expected)
        if compared.top1_agrees:
            compared.text = compared.expected_text
        elif not compared.fault:  # the judged pass was fed float32's tokens, so its own lead elsewhere
            device_pass = DevicePass(self.kernels, plan, lambda _: None, judged=False)
            compared.text = text_of(self.model.run(replace(baseline.example, tokens=[]), device_pass))

    def add_shares(self, baseline: Baseline, judged: JudgedPass, weight: float) -> None:
        """Record each layer's share of the final error, times `weight`. Raises `NoGradients`.

        A call's own error is carried to the output to first order, and projected on the final error.
        """
        if judged.compared.fault:
            raise NoGradients(f"the output {judged.compared.fault}")
        final_error = (_concatenate(judged.outputs) - _concatenate(baseline.expected)).nan_to_num(0, 0, 0)
        norm = float(final_error.double().norm())
        if not norm:
            return
        gradient_pass = GradientPass(self.model, baseline.example, lambda call: call.site in judged.errors)
        shares = []  # none is recorded unless autograd gives all
        for site, index, gradients in gradient_pass.gradients(final_error[None] / norm):
            error = judged.errors[site].pop(index, None)
            if error is not None and error.numel() == gradients.shape[1]:
                moved = float(gradients[0].float() @ error.flatten().float().nan_to_num_(0, 0, 0))
                shares.append((site, moved / norm))
        for site, share in shares:
            self.log.add_share(_layer_key(site, baseline.example), share * weight)

    def add_work(self, work: float) -> None:
        self.work += work
        self.progress.advance(work)

    def _run_on_device(
        self, baseline: Baseline, plan: Plan | None, on_verdict: Listener | None
    ) -> tuple[Outputs, DevicePass]:
        def record(substitution: Substitution) -> None:
            self.add_work(cost(substitution.converted.variation))
            if on_verdict:
                on_verdict(substitution)

        device_pass = DevicePass(self.kernels, plan, record, judged=on_verdict is not None)
        return self.model.run(baseline.example, device_pass), device_pass

    def _add_distance(self, baseline: Baseline, call: LayerCall, metric: str) -> None:
        expected, output = baseline.projections.get(call.site), _first_output(call)
        if expected is None or output is None:
            return
        got = random_projection(output)
        if got.shape == expected.shape:
            self.log.add_distance(_layer_key(call.site, baseline.example), metric, got, expected)

    def _add_workload(self, workloads: dict[str, Workload], substitution: Substitution) -> None:
        """Add a call's multiply-adds to its layer's workload."""
        call, variation = substitution.call, substitution.converted.variation
        converter, record = self.kernels.converter, record_of(variation.op)
        if call.site.layer not in workloads:
            weights: Any = record.product and call.arguments[record.product.right]
            workloads[call.site.layer] = Workload(
                record.default_compute(variation.args, self.kernels.chip).with_settings(
                    self.kernels.settings
                ),
                weights=weights.numel() if converter.is_weight(weights) else 0,
                is_table=substitution.is_table,
                takes_blocks=converter.block_weights(call.op, call.arguments) is not None,
            )
        workloads[call.site.layer].multiply_adds += multiply_adds(variation)
