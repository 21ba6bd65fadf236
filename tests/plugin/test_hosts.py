"""Runs over ssh and sockets, against real servers that the tests start on localhost."""

import getpass
import os
import shutil
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
from harness import call, essence, opvary, results_in, save_kernels, save_variations, tensor

from opvary.cli import main

SSHD = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")
pytestmark = pytest.mark.skipif(not (SSHD and shutil.which("ssh")), reason="OpenSSH is not installed")

CASES = [call("relu", self=tensor(rows, 40)) for rows in range(1, 13)]
# Three rows crash the worker. The first host to meet six rows says so, and waits to be killed.
KERNEL = """
import os, pathlib, time

@kernel("aten.relu.default")
def relu(x):
    if x.shape[0] == 3:
        print("about to crash, with home", os.environ.get("OPVARY_HOME"), flush=True)
        os.abort()
    marker = pathlib.Path({marker!r})
    if x.shape[0] == 6 and "SSH_CONNECTION" in os.environ and not marker.exists():
        marker.write_text(os.environ["SSH_CONNECTION"].split()[-1])
        time.sleep(600)
    return ttnn.relu(x)
"""
SOCKET_SERVER = """
from execnet.gateway_base import get_execmodel
from execnet.script import socketserver

socketserver.execmodel = get_execmodel("thread")
listener = socketserver.bind_and_listen("127.0.0.1:0", socketserver.execmodel)
print(listener.getsockname()[1], flush=True)
socketserver.startserver(listener)
"""


class Server:
    """An sshd on a free port of localhost, which accepts only the tests' own key."""

    def __init__(self, keys):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        settings = {
            "ListenAddress": f"127.0.0.1:{self.port}",
            "HostKey": keys / "host",
            "AuthorizedKeysFile": keys / "user.pub",
            "PasswordAuthentication": "no",
            "StrictModes": "no",
            "PidFile": "none",
            "PermitUserRC": "no",
            "SetEnv": f"HOME={keys}",
        }
        options = [f"-o{name}={value}" for name, value in settings.items()]
        self.process = psutil.Popen([SSHD, "-D", "-e", "-f", os.devnull, *options], stderr=subprocess.PIPE)
        assert b"listening" in (line := self.process.stderr.readline()), line
        self.spec = f"ssh=-p {self.port} test-host//ssh_config={keys / 'config'}//chdir={keys}"

    def kill(self):
        """Kill the server and all that it runs, as a power cut would."""
        with suppress(psutil.NoSuchProcess):
            for process in [self.process, *self.process.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        self.process.wait()


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ssh")
    for name in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / name], check=True)
    (folder / "known_hosts").write_text(f"test-host {(folder / 'host.pub').read_text()}")
    (folder / "config").write_text(
        f"HostName 127.0.0.1\nUser {getpass.getuser()}\nIdentityFile {folder / 'user'}\nIdentitiesOnly yes\n"
        f"HostKeyAlias test-host\nUserKnownHostsFile {folder / 'known_hosts'}\nBatchMode yes\n"
    )
    if os.geteuid() == 0:
        Path("/run/sshd").mkdir(exist_ok=True)  # sshd, as root, does not start without it
    return folder


@pytest.fixture
def servers(keys):
    started = [Server(keys), Server(keys)]
    yield started
    for server in started:
        server.kill()


@pytest.fixture
def words(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPVARY_HOME", str(tmp_path / "home"))
    save_kernels(tmp_path / "kernels", KERNEL.format(marker=str(tmp_path / "waiting")))
    save_variations(tmp_path / "cases.json", CASES)
    return ["run", "--target=model", "--quick", "--no-retry", "--kernels=kernels", "--variations=cases.json"]


def run_and_kill_a_host(words, servers, folder):
    """Run over the servers, and kill the one that meets the waiting case."""
    hosts = [f"--tx={server.spec}" for server in servers]
    marker = folder / "waiting"
    with ThreadPoolExecutor() as pool:
        run = pool.submit(opvary, *words, *hosts, "--report-dir=remote", cwd=folder)
        while not (run.done() or (marker.exists() and marker.read_text())):
            time.sleep(0.05)
        assert marker.exists(), run.result().stdout + run.result().stderr
        next(server for server in servers if server.port == int(marker.read_text())).kill()
        return run.result()


def test_a_run_that_loses_one_of_two_hosts_equals_a_local_one(words, servers, tmp_path):
    done = run_and_kill_a_host(words, servers, tmp_path)
    assert done.returncode == 1, done.stdout + done.stderr
    assert "1 failed, 11 passed" in done.stdout
    assert main([*words, "--report-dir=local"]) == 1
    assert essence(tmp_path / "remote") == essence(tmp_path / "local")
    assert len((tmp_path / "remote/results.jsonl").read_text().splitlines()) == len(CASES)

    evidence = tmp_path / "remote/evidence" / CASES[2].id
    assert f"are kept in {evidence}" in done.stdout
    logs = "".join(path.read_text() for path in evidence.rglob("*") if path.is_file())
    assert f"about to crash, with home {tmp_path / 'home'}" in logs


def test_a_run_that_loses_its_only_host_can_be_resumed(words, servers, tmp_path):
    done = run_and_kill_a_host(words, servers[:1], tmp_path)
    assert done.returncode == pytest.ExitCode.INTERRUPTED, done.stdout + done.stderr
    assert "every host is lost" in done.stdout + done.stderr
    assert "Traceback" not in done.stdout + done.stderr
    assert 0 < len(results_in(tmp_path / "remote")) < len(CASES)
    assert main(["run", "--resume=remote"]) == 1
    assert len(results_in(tmp_path / "remote")) == len(CASES)


def test_an_unusable_host_is_refused_before_the_run(words, servers, tmp_path, capfd):
    good, dead = servers
    dead.kill()
    refusals = {
        "ssh cannot log in": [f"--tx={dead.spec}"],
        "no Python there has this release of opvary": [f"--tx={good.spec}//python=/no/python"],
        "the target sim is unavailable there": [f"--tx={good.spec}", "--target=sim"],
    }
    for message, more in refusals.items():
        assert main([*words, *more, "--report-dir=remote"]) == pytest.ExitCode.USAGE_ERROR
        assert message in capfd.readouterr().err
        assert not (tmp_path / "remote").exists()


@contextmanager
def socket_server(folder, **variables):
    """Yield the spec of execnet's socket server on localhost, which takes a single connection."""
    (folder / "elsewhere").mkdir(exist_ok=True)
    with subprocess.Popen(
        [sys.executable, "-c", SOCKET_SERVER],
        cwd=folder / "elsewhere",
        env=os.environ | {"TMPDIR": str(folder)} | variables,
        stdout=subprocess.PIPE,
        text=True,
    ) as server:
        try:
            yield f"socket=127.0.0.1:{int(server.stdout.readline())}"
        finally:
            server.kill()


def test_a_socket_host_runs_beside_an_ssh_host(words, servers, tmp_path):
    save_variations(tmp_path / "cases.json", CASES[:2])
    with socket_server(tmp_path) as spec:
        done = opvary(*words, f"--tx={spec}", f"--tx={servers[0].spec}", "--report-dir=remote", cwd=tmp_path)
    assert done.returncode == 0 and "2 passed" in done.stdout, done.stdout + done.stderr
    assert main([*words, "--report-dir=local"]) == 0
    assert essence(tmp_path / "remote") == essence(tmp_path / "local")


def test_an_unusable_socket_host_is_refused_before_the_run(words, tmp_path, capfd):
    def refusal(*more):
        assert main([*words, *more, "--report-dir=remote"]) == pytest.ExitCode.USAGE_ERROR
        assert not (tmp_path / "remote").exists()
        return capfd.readouterr().err

    other_torch = tmp_path / "site/torch-0.1.dist-info"
    other_torch.mkdir(parents=True)
    (other_torch / "METADATA").write_text("Name: torch\nVersion: 0.1\n")
    with socket_server(tmp_path, PYTHONPATH=str(other_torch.parent)) as spec:
        assert f"--tx {spec}: it has torch 0.1, but popen has" in refusal(f"--tx={spec}", "--tx=popen")
    assert f"--tx {spec}: it cannot be reached" in refusal(f"--tx={spec}")
    assert "no --px has the id 'absent'" in refusal("--tx=popen//via=absent")
