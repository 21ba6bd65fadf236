"""Whether a model triggers a hazard with its own calls.

A torch model's capture keeps no preludes, and a ttnn program's sample may leave out the call that follows the
trigger. So an op that proves to be wrong after some other call is run again, in the model's order.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from opvary.capture.thinning import count_elements
from opvary.capture.ttnn_calls.preludes import CallHistory, prelude_for
from opvary.data.result import Result
from opvary.data.store import Run, RunWriter
from opvary.data.variation import Variation
from opvary.ops import record_of
from opvary.reports.write import write_reports
from opvary.runner.batch import Batch
from opvary.runner.options import RunOptions

_MAX_ELEMENTS = 2**18  # of a call outside the sample


def with_triggered_hazards(run: Run, variations: Sequence[Variation], options: RunOptions) -> Run:
    """Add to the stored run the calls that fail after the model's own earlier calls, and return it.

    `variations` are all of the model's, in order of first use.
    """
    ops = {result.op for result in run.results if result.is_hazard and result.failing_variation().prelude}
    sampled = {result.id for result in run.results}
    cases = list(_after_earlier_calls([case for case in variations if case.op in ops], sampled))
    if not cases:
        return run
    assert run.path
    batch = Batch(replace(options, quick=True), cases, run.path)
    with batch.start_runner() as runner:
        triggered = list(filter(_needs_its_context, (batch.run(runner, case).result for case in cases)))
    if not triggered:
        return run
    with RunWriter(run.path, run.info, resume=True) as writer:
        for result in triggered:
            writer.append(result)
    write_reports(writer.run, run.path)
    return writer.run


def _needs_its_context(result: Result) -> bool:
    return result.fails() and result.context_reason is not None


def _after_earlier_calls(variations: Sequence[Variation], sampled: Collection[str]) -> Iterator[Variation]:
    """Yield each affordable call that has not yet run after the earlier calls of its op, with them as a prelude."""
    by_id = {variation.id: variation for variation in variations if not variation.incomplete}
    history = CallHistory(program_cache=0)
    for variation in by_id.values():
        earlier = [by_id[name] for name in history.candidates_for(variation)]
        history.add(variation)
        if variation.id not in sampled and count_elements(variation) > _MAX_ELEMENTS:
            continue
        if variation.prelude:
            if variation.id not in sampled:
                yield variation
        # A ttnn call without a prelude was the first of its op on its device.
        elif record_of(variation.op).uses_kernel and (prelude := prelude_for(variation, earlier)):
            yield replace(variation, prelude=prelude)
