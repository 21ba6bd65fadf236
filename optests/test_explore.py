"""One search for each op, as `opvary explore` makes it. Collected only with `--explore SECONDS`."""

from opvary.diagnose.explore.session import check_op


def test_explore(runner, explored_op, pytestconfig):
    check_op(runner, explored_op, pytestconfig.option.explore)
