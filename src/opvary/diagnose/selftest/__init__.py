"""The self-test: how many faults opvary's verdict catches, compared with PCC and `assert_close`."""
