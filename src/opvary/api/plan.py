"""The former names of `api/batch.py`, until `sweep` has switched."""

from typing import Any

from opvary.api.batch import Batch
from opvary.runner.options import option_arguments


class Plan:
    @staticmethod
    def of(given: Any, more: Any = ()) -> Batch:
        return Batch.from_arguments(given, more, command="sweep")


def add_plan_options(add: Any) -> None:
    for flag, keywords in option_arguments({"resume", "reuse", "reuse_on_card", "shard", "known"}):
        add(flag, **keywords)
