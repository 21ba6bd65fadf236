"""One test for each variation: its kernel runs on the target, and is judged against torch."""


def test_op(case):
    case.check()
