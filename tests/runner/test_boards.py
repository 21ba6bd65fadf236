"""Naming and resetting boards. The host is `card_host`, and no process is started."""

import itertools
import os
import random
import shlex
import shutil
import subprocess
import tempfile
from collections import Counter
from contextlib import suppress
from types import SimpleNamespace

import pytest
from card_host import P150, P300, Busy, Host

from opvary.data.reason import make_reason
from opvary.errors import UserError
from opvary.runner import boards as boards_module
from opvary.runner import device as device_module
from opvary.runner.boards import BoardPool, NoBoard, board_environment, chosen_boards, reset
from opvary.runner.device import DeviceLost, WorkerDevice
from opvary.runner.options import RunOptions
from opvary.runner.process import WorkerLost
from opvary.runner.protocol import Reply
from opvary.targets.choice import unavailable_reason
from opvary.targets.stack import TtnnInstall

A, B, C = "0000:01:00.0", "0000:c1:00.0", "0000:c2:00.0"
VERSIONS = ("3.0.20", "3.0.39", "4.1.2", "4.2.0", "6.2.1")
INHERITED = ("tt-smi -r", "tt-smi -r 0", "tt-smi -glx_reset_auto", "tt-smi -r {board}")


@pytest.fixture
def new_host(tmp_path, monkeypatch):
    """A function that creates an empty host and makes it current. Reset commands go to its fake tt-smi."""

    def run(command, env=None, **_):
        words = shlex.split(command) if isinstance(command, str) else list(command)
        assert words[0] == "tt-smi"
        status, message = Host(os.environ["CARD_HOST"]).tt_smi(words[1:], env or os.environ)
        return subprocess.CompletedProcess(words, status, message, "")

    def make_host(**variables):
        host = Host(tmp_path / str(next(numbers)))
        os.makedirs(host.nodes)
        os.environ.clear()
        os.environ.update(CARD_HOST=host.root, OPVARY_DEVICE_DIR=host.nodes, OPVARY_HOME=str(tmp_path))
        os.environ.update({"TT_SMI_VERSION": VERSIONS[-1], **variables})
        tempfile.tempdir = host.root
        return host

    numbers = itertools.count()
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(tempfile, "tempdir", None)
    monkeypatch.setattr(subprocess, "run", run)
    monkeypatch.setattr(boards_module, "_HOLDER_WAIT_SECONDS", 0)
    ttnn = TtnnInstall(tmp_path / "site/ttnn")
    vars(ttnn).update(own_sfpi=tmp_path)
    monkeypatch.setattr(TtnnInstall, "find", lambda: ttnn)
    return make_host


def host_with_three_boards(new_host, **variables):
    host = new_host(**variables)
    for node, address in enumerate((C, A, B)):
        host.fit(node, address)
    return host


@pytest.mark.parametrize(
    ("visible", "cards", "boards"),
    [
        (None, None, [A]),
        (None, f"2,{B}", [C, B]),
        ("2,1", "0", [C]),
        ("0000:c", "all", [B, C]),
        ("00.0", "all", [A, B, C]),
    ],
)
def test_boards_are_named_as_umd_names_them(new_host, visible, cards, boards):
    host_with_three_boards(new_host, **({} if visible is None else {"TT_VISIBLE_DEVICES": visible}))
    assert chosen_boards(cards) == boards
    assert len({board_environment(board)["OPVARY_INSPECTOR_PORT"] for board in boards}) == len(boards)


@pytest.mark.parametrize(
    ("visible", "cards", "message"),
    [
        ("", None, "no board is visible"),
        ("3", None, "'3' names no board"),
        ("0000:d", None, "names no board"),
        ("1,2", "2", "'2' is not one of"),
        ("1,2", A, "is not one of"),
    ],
)
def test_a_name_of_no_visible_board_is_refused(new_host, visible, cards, message):
    host_with_three_boards(new_host, TT_VISIBLE_DEVICES=visible)
    with pytest.raises(UserError, match=message):
        chosen_boards(cards)
    assert visible or "is empty" in unavailable_reason("card")


@pytest.mark.parametrize("version", VERSIONS[1:])
@pytest.mark.parametrize("inherited", ["", *INHERITED[:3]])
def test_any_tt_smi_resets_that_board_alone(new_host, version, inherited):
    host = host_with_three_boards(new_host, TT_SMI_VERSION=version, TT_SMI_RESET_COMMAND=inherited)
    assert (reset(B), host.events()) == (None, [f"reset {B}"])


def test_a_mesh_holds_all_its_boards_and_resets_no_other(new_host):
    host = host_with_three_boards(new_host)
    with pytest.raises(UserError, match="name the mesh's own with --cards"):
        BoardPool(None, "too-many", 0, (1, 2))
    mesh, other = BoardPool("1,2", "mesh", 0, (1, 2)), BoardPool("2", "other", 0)
    boards = mesh.acquire()
    assert board_environment(boards)["TT_VISIBLE_DEVICES"] == f"{B},{C}"
    with pytest.raises(NoBoard, match="busy"):
        other.acquire()
    host.set_other_job(C, True)
    assert "it was not reset" in reset(boards) and host.events() == []
    host.set_other_job(C, False)
    assert (reset(boards), host.events()) == (None, [f"reset {B}", f"reset {C}"])

    mesh.release()
    assert other.acquire() == C
    with pytest.raises(NoBoard, match="busy"):
        BoardPool("1,2", "later", 0, (1, 2)).acquire()
    assert BoardPool("1", "beside", 0).acquire() == B


def test_the_stand_in_resets_every_board_for_an_id_that_matches_nothing(new_host):
    host = host_with_three_boards(new_host)
    host.tt_smi(["-r", "0000:ff:00.0"], os.environ)
    assert len(host.events("reset")) == len(host.events("open")) == 3


def test_a_board_that_goes_as_tt_smi_starts_takes_no_other_with_it(new_host):
    host = host_with_three_boards(new_host)
    host.mark("fading", B)
    assert reset(B).endswith(f"exited with 1: TT_VISIBLE_DEVICES: {B} matches no device")
    assert "tt-smi -ls" in reset(B)
    assert host.events() == []


def test_an_inherited_command_runs_only_where_there_is_no_other_board(new_host):
    host = new_host(TT_SMI_RESET_COMMAND="tt-smi -glx_reset_auto")
    host.fit(0, A)
    assert (reset(A), host.events()) == (None, [f"reset {A}", f"open {A}"])
    host.fit(1, B, withheld=True)
    assert (reset(A), host.events()[2:]) == (None, [f"reset {A}"])


def test_in_doubt_nothing_is_reset_and_the_command_is_given(new_host):
    host = new_host()
    host.fit(0, A, lists_holders=False)
    host.fit(1, B, kind=P300, serial="1")
    host.fit(2, C, kind=P300, serial="1")
    host.set_other_job(C, True)
    assert "the driver does not say who holds it" in reset(A)
    assert f"a chip of the same board. When nobody uses it, run `tt-smi -r {B} --no_reinit`" in reset(B)
    host.vanish(C)
    assert "does not list the other chip" in reset(B)
    os.environ["TT_SMI_VERSION"] = VERSIONS[0]
    assert "too old" in reset(B)
    assert host.events() == []


class Worker:
    """A fake worker. A job is the name of what it does to the board."""

    pid, folder = 1, None

    def __init__(self, _supervisor, environment):
        self.host, self.environment, self.message = Host(environment["CARD_HOST"]), environment, ""

    def send(self, method, *args, timeout, hang_timeout=None):
        self.request = method, args

    def receive(self):
        method, args = self.request
        if method == "open":
            try:
                self.board = self.host.open(self.environment)
            except Busy as warning:
                self.message = str(warning)
                raise WorkerLost("hang", make_reason("timeout", seconds=1.0)) from None
            except RuntimeError as error:
                raise UserError(str(error)) from None
        return self.run(*args) if method == "run" else {"load": {}, "open": "blackhole"}.get(method)

    def run(self, job):
        if job in ("hang", "timeout", "wedging crash"):
            self.host.mark("wedged", self.board)
        if job == "hang" or "crash" in job:
            raise WorkerLost(job.split()[-1], make_reason("said", text=job))
        return Reply("hang" if job == "timeout" else None)

    def log(self):
        return self.message

    def stop(self, *, gently):
        pass


def random_host(new_host, rng):
    """Return a random host, a `--cards` value, the boards that it selects, and each p300 chip's twin."""
    host = new_host(TT_SMI_VERSION=rng.choice(VERSIONS), TT_LOGGER_LEVEL="error")
    addresses = [f"0000:{bus:02x}:00.0" for bus in sorted(rng.sample(range(0xBA, 0xC8), rng.randint(1, 4)))]
    pair = rng.sample(addresses, 2) if len(addresses) > 1 and rng.random() < 0.3 else []
    lists_holders = rng.random() < 0.9
    for place, (address, node) in enumerate(zip(addresses, rng.sample(range(5), 4), strict=False)):
        kind, serial = (P300, "pair") if address in pair else (P150, None)
        withheld = place > 0 and rng.random() < 0.15
        host.fit(node, address, kind=kind, serial=serial, withheld=withheld, lists_holders=lists_holders)
    visible = present = list(host.present())
    if rng.random() < 0.5:
        visible = sorted(rng.sample(present, rng.randint(1, len(present))))
        names = (rng.choice([board, board[:7], str(present.index(board))]) for board in visible)
        os.environ["TT_VISIBLE_DEVICES"] = ",".join(names)
    if rng.random() < 0.4:
        os.environ["TT_SMI_RESET_COMMAND"] = rng.choice(INHERITED)
    places = rng.sample(range(len(visible)), rng.randint(1, min(len(visible), 2)))
    cards = None if places == [0] else ",".join(map(str, places))
    return host, cards, {visible[place] for place in places}, dict(zip(pair, pair[::-1], strict=True))


def disturb(host, rng, ours):
    address = rng.choice([*host.present(), *sorted(ours)])
    event = rng.choice(["job comes", "job comes", "job goes", "vanish", "fading", "dead", "wedged"])
    if event.startswith("job"):
        host.set_other_job(address, event == "job comes")
    elif event == "vanish":
        host.vanish(address)
    else:
        host.mark(event, address)


def test_no_board_but_our_own_is_ever_reset_or_opened(new_host, monkeypatch):
    monkeypatch.setattr(device_module, "WorkerProcess", Worker)
    monkeypatch.setattr(device_module, "CacheSlot", lambda _: SimpleNamespace(path="", release=lambda: None))
    supervisor, seen = SimpleNamespace(is_alive=True, close=lambda: None), Counter()
    for seed in range(1000):
        rng = random.Random(seed)
        host, cards, ours, twins = random_host(new_host, rng)
        for _ in range(rng.randint(1, 2)):  # a command such as triage opens the device more than once
            options = RunOptions(target="card", cards=cards)
            with suppress(DeviceLost), WorkerDevice(options, supervisor=supervisor) as device:
                for _ in range(rng.randint(1, 4)):
                    if rng.random() < 0.4:
                        disturb(host, rng, ours)
                    job = rng.choice(["pass", "hang", "timeout", "crash", "wedging crash"])
                    device.submit(job, "case", 1)
                    board, before = device.board, len(host.events("reset"))
                    device.collect()
                    resets = host.events("reset")[before:]
                    may_reset = job != "pass" and not (board in twins and host.has("job", twins[board]))
                    assert resets in ([], [f"reset {board}"] * may_reset), f"seed {seed}"
                    if resets:
                        seen["reset"] += 1
                    else:
                        seen["given up" if device.board is None else "kept"] += 1
        assert {event.split()[1] for event in host.events()} <= ours, f"seed {seed}"
        shutil.rmtree(host.root)
    assert min(seen["reset"], seen["given up"], seen["kept"]) > 300, seen
