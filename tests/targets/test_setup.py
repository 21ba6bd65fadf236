"""`opvary setup` against a release server on loopback, and what `doctor` then says."""

import functools
import hashlib
import http.server
import json
import os
import platform
import tarfile
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
from harness import needs

from opvary.cli import main
from opvary.targets.choice import choose_target, missing_ttnn, unavailable_reason
from opvary.targets.environment import environment
from opvary.targets.stack import (
    CHIPS,
    COMPILER,
    TtnnInstall,
    compiler_problem,
    simulated_chip,
    simulator_library,
)

LIBRARY = b"\x7fELF a simulator, with libttsim_init"
WORMHOLE = LIBRARY + bytes.fromhex("521e1e40")  # its PCI ids
SFPI_ASSET = f"tenstorrent/sfpi/releases/download/7.0.1/sfpi_7.0.1_{platform.machine()}_debian.txz"
TTSIM_NAME = "libttsim_bh_aarch64.so" if platform.machine() == "aarch64" else "libttsim_bh.so"
TTSIM_ASSET = f"tenstorrent/ttsim/releases/download/v1.10.0/{TTSIM_NAME}"


def write_executable(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    path.chmod(0o755)
    return path


def make_sfpi(folder, version="7.0.1", compiling=""):
    says = f"echo 'riscv-tt-elf-g++ (tenstorrent/sfpi:{version}[1]) 15.1.0'"
    write_executable(
        folder / COMPILER, f'#!/bin/sh\n[ "$1" = --version ] && {says} && exit\n{compiling or "exit 0"}\n'
    )
    return folder


class Handler(http.server.SimpleHTTPRequestHandler):
    def do_GET(self):
        if token := self.headers["Authorization"]:
            write_executable(Path(self.directory, "authorised"), f"{self.path} {token}")
        super().do_GET()


@pytest.fixture
def site(tmp_path, monkeypatch):
    """The served folder. The machine has a ttnn wheel, and nothing else yet."""
    site = tmp_path / "site"
    with tarfile.open(write_executable(site / SFPI_ASSET, b""), "w:xz") as archive:
        archive.add(make_sfpi(tmp_path / "built"), "sfpi")
    write_executable(site / TTSIM_ASSET, LIBRARY)
    asset = {"name": TTSIM_NAME, "digest": f"sha256:{hashlib.sha256(LIBRARY).hexdigest()}"}
    write_executable(site / "repos/tenstorrent/ttsim/releases/tags/v1.10.0", json.dumps({"assets": [asset]}))
    checksum = hashlib.sha256((site / SFPI_ASSET).read_bytes()).hexdigest()
    release = f"sfpi_version='7.0.1'\nsfpi_{platform.machine()}_debian_txz_hash='{checksum}'\n"
    write_executable(tmp_path / "ttnn/tt_metal/sfpi-version", release)

    handler = functools.partial(Handler, directory=site)
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    monkeypatch.setattr(TtnnInstall, "find", lambda: TtnnInstall(tmp_path / "ttnn"))
    monkeypatch.setattr("opvary.targets.stack.SYSTEM_SFPI", tmp_path / "none")
    for name in ("OPVARY_GITHUB_URL", "OPVARY_GITHUB_API_URL"):
        monkeypatch.setenv(name, f"http://127.0.0.1:{server.server_port}")
    for name in (
        "TT_METAL_SIMULATOR",
        "TT_METAL_RUNTIME_ROOT",
        "GITHUB_TOKEN",
        "OPVARY_GITHUB_TOKEN",
        "PYTEST_XDIST_WORKER",
    ):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("OPVARY_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("OPVARY_DEVICE_DIR", str(tmp_path / "none"))
    yield site
    server.shutdown()
    server.server_close()


def doctor(capsys):
    capsys.readouterr()
    main(["doctor", "--quick"])
    return capsys.readouterr().out


def test_setup_makes_the_simulator_available(site, capsys):
    before = doctor(capsys)
    assert "sim    unavailable: ttnn's compiler, SFPI 7.0.1, is missing; run `opvary setup`" in before
    assert "auto takes model" in before
    assert main(["setup"]) == 0
    assert "100%" in capsys.readouterr().out
    after = doctor(capsys)
    assert "auto takes sim" in after
    assert "ttsim  1.10.0" in after


@pytest.mark.parametrize("asset", [SFPI_ASSET, TTSIM_ASSET])
def test_a_download_that_fails_its_checksum_is_not_installed(site, capsys, asset):
    write_executable(site / asset, (site / asset).read_bytes()[:-1])
    assert main(["setup"]) == 2
    assert "wrong checksum" in capsys.readouterr().err
    assert "sim    unavailable" in doctor(capsys)


def test_a_failed_download_names_the_other_way(site, capsys):
    (site / SFPI_ASSET).unlink()
    assert main(["setup"]) == 2
    assert "opvary setup --sfpi DIR" in capsys.readouterr().err


def test_local_copies_are_checked_and_adopted(site, tmp_path, capsys):
    assert main(["setup", "--sfpi", str(make_sfpi(tmp_path / "other", "7.9.9"))]) == 0
    assert main(["setup", "--sfpi", str(site)]) == 2
    assert main(["setup", "--ttsim", str(site / SFPI_ASSET)]) == 2
    errors = capsys.readouterr().err
    assert "was built for 7.0.1" in errors
    assert "not an SFPI folder" in errors
    assert "not a ttsim library" in errors
    assert main(["setup", "--sfpi", str(tmp_path / "built"), "--ttsim", str(site / TTSIM_ASSET)]) == 0
    assert "auto takes sim" in doctor(capsys)
    assert {path.name for path in (tmp_path / "ttnn").iterdir()} == {"tt_metal"}


def test_a_source_build_is_used_as_it_is(site, tmp_path, monkeypatch):
    make_sfpi(tmp_path / "tt-metal/runtime/sfpi")
    package = write_executable(tmp_path / "tt-metal/ttnn/ttnn/__init__.py", "").parent
    monkeypatch.setattr(TtnnInstall, "find", lambda: TtnnInstall(package))
    monkeypatch.setenv("TT_METAL_SIMULATOR", "left over")
    assert not {"TT_METAL_RUNTIME_ROOT", "TT_METAL_SIMULATOR"} & set(environment("card", "blackhole"))
    before = TtnnInstall(package).library_hash()
    write_executable(tmp_path / "tt-metal/tt_metal/hw/kernel.cpp", "edited")
    assert TtnnInstall(package).library_hash() != before


def test_a_compiler_that_only_prints_its_version_is_refused(site, tmp_path, capsys):
    lacking = "echo 'cc1plus: error while loading shared libraries: libmpc.so.3: cannot open' >&2; exit 1"
    assert main(["setup", "--sfpi", str(make_sfpi(tmp_path / "lacking", compiling=lacking))]) == 2
    assert "lacks libmpc.so.3; on Debian or Ubuntu, run `apt install libmpc3`" in capsys.readouterr().err
    assert "SFPI   not found" in doctor(capsys)
    make_sfpi(tmp_path / "ttnn/runtime/sfpi", compiling=lacking)
    assert (main(["setup"]), main(["doctor", "--quick"])) == (2, 1)
    assert "dry    broken (wormhole): SFPI does not compile" in doctor(capsys)


def test_a_compiler_that_insists_on_a_cpu_is_accepted(site, tmp_path, capsys):
    insisting = (
        """case "$*" in *-mcpu=tt-*) exit 0;; esac; echo "a '-mcpu=' option must be provided" >&2; exit 1"""
    )
    assert main(["setup", "--sfpi", str(make_sfpi(tmp_path / "current", compiling=insisting))]) == 0
    assert "and it compiles" in doctor(capsys)


@pytest.mark.parametrize("option", [["--arch", "wormhole"], ["--ttsim-tag", "v1.10.0"]])
def test_a_simulators_option_is_refused_where_none_is_installed(site, tmp_path, capsys, option):
    assert main(["setup", "--sfpi", str(tmp_path / "built"), *option]) == 2
    assert option[0] in capsys.readouterr().err


def test_setup_says_when_what_it_installs_will_not_be_used(site, tmp_path, capsys, monkeypatch):
    make_sfpi(tmp_path / "ttnn/runtime/sfpi")
    monkeypatch.setenv("TT_METAL_SIMULATOR", str(write_executable(tmp_path / "own.so", LIBRARY)))
    assert main(["setup", "--sfpi", str(tmp_path / "built"), "--ttsim", str(site / TTSIM_ASSET)]) == 0
    errors = capsys.readouterr().err
    assert "uses its own compiler" in errors and "while TT_METAL_SIMULATOR names another" in errors


@pytest.mark.parametrize("place", ["sfpi/7.0.1/notes.txt", "ttsim/libttsim_bh.so"])
def test_setup_replaces_no_file_of_another_kind(site, tmp_path, place):
    notes = write_executable(tmp_path / "home" / place, "my notes")
    assert main(["setup", "--sfpi", str(tmp_path / "built"), "--ttsim", str(site / TTSIM_ASSET)]) == 2
    assert notes.read_text() == "my notes"


def test_setup_does_not_delete_the_compiler_that_it_is_given(site, tmp_path):
    given = make_sfpi(make_sfpi(tmp_path / "home/sfpi/7.0.1") / "patched")
    assert main(["setup", "--sfpi", str(given)]) == 2
    assert (given / COMPILER).is_file()


def test_adopting_the_installed_simulator_again_keeps_its_version(site, tmp_path, capsys):
    assert main(["setup"]) == 0
    assert main(["setup", "--ttsim", str(tmp_path / "home/ttsim/libttsim_bh.so")]) == 0
    assert "ttsim  1.10.0" in doctor(capsys)


def test_a_meshs_simulator_is_installed_beside_that_of_one_chip(site, tmp_path, capsys):
    one = str(write_executable(tmp_path / "one.so", WORMHOLE))
    eight = str(write_executable(tmp_path / "eight.so", WORMHOLE + b"chip_id_to_coord"))
    assert main(["setup", "--sfpi", str(tmp_path / "built"), "--ttsim", one]) == 0
    assert "opvary setup --arch wormhole --mesh 1x2" in unavailable_reason("sim", "wormhole", (1, 2))
    assert main(["setup", "--mesh", "1x2", "--ttsim", one]) == 2
    assert main(["setup", "--mesh", "1x8", "--ttsim", eight]) == 2
    errors = capsys.readouterr().err
    assert "give libttsim_wh_x8.so" in errors and "runs only a 1x2 mesh" in errors
    assert main(["setup", "--arch", "wormhole", "--mesh", "1x2", "--ttsim", eight]) == 0
    assert simulator_library("wormhole").read_bytes() == WORMHOLE
    assert "sim    is installed (1x2 mesh of wormhole)" in doctor(capsys)


def test_a_library_is_filed_under_the_chip_that_it_simulates(site, tmp_path, capsys, monkeypatch):
    given = str(write_executable(tmp_path / "libttsim.so", WORMHOLE))
    assert main(["setup", "--ttsim", given, "--arch", "blackhole"]) == 2
    assert "it simulates wormhole, not blackhole" in capsys.readouterr().err
    assert main(["setup", "--sfpi", str(tmp_path / "built"), "--ttsim", given]) == 0
    report = doctor(capsys)
    assert "sim    is installed (wormhole)" in report and "the blackhole simulator is missing" in report
    write_executable(tmp_path / "home/ttsim/libttsim_bh.so", WORMHOLE)
    assert "simulates wormhole, not blackhole" in unavailable_reason("sim")
    assert (main(["setup"]), unavailable_reason("sim")) == (0, None)
    monkeypatch.setenv("TT_METAL_SIMULATOR", given)
    assert "give --arch wormhole" in unavailable_reason("sim")


@needs("sim")
def test_the_real_compiler_and_simulators_are_recognised():
    assert compiler_problem(TtnnInstall.find().sfpi) is None
    assert all(
        simulated_chip(simulator_library(chip)) == chip
        for chip in CHIPS
        if not unavailable_reason("sim", chip)
    )
    assert simulated_chip(simulator_library("blackhole")) == "blackhole"


@pytest.mark.parametrize(("version", "warns"), [("0.76.0", False), ("0.81.1", True)])
def test_an_unknown_pair_gets_a_warning(site, capsys, monkeypatch, version, warns):
    monkeypatch.setattr(TtnnInstall, "version", version)
    assert main(["setup"]) == 0
    assert choose_target("sim", "blackhole")[0] == "sim"
    pair = "and ttsim 1.10.0 are not known to match"
    assert (capsys.readouterr().err.count(pair), pair in doctor(capsys)) == (warns, warns)


def publish_ttsim(site, version, for_ttnn):
    write_executable(site / TTSIM_ASSET.replace("1.10.0", version), LIBRARY)
    releases = site / "repos/tenstorrent/ttsim/releases/tags"
    write_executable(releases / f"v{version}", (releases / "v1.10.0").read_text())
    write_executable(site / f"tenstorrent/tt-metal/raw/v{for_ttnn}/tt_metal/ttsim-version", f"v{version}\n")


@pytest.mark.parametrize(("first", "installed"), [([], "1.11.2"), (["--ttsim-tag", "v1.10.0"], "1.10.0")])
def test_the_simulator_follows_ttnn_unless_the_user_chose_it(site, capsys, monkeypatch, first, installed):
    publish_ttsim(site, "1.11.2", for_ttnn="0.90.0")
    monkeypatch.setattr(TtnnInstall, "version", "0.76.0")
    assert main(["setup", *first]) == 0
    monkeypatch.setattr(TtnnInstall, "version", "0.90.0")
    assert main(["setup"]) == 0
    report = doctor(capsys)
    assert f"ttsim  {installed}" in report
    assert ("--ttsim-tag v1.11.2" in report) == (installed != "1.11.2")


def test_a_source_tree_names_its_own_simulator(site, capsys, monkeypatch, tmp_path):
    publish_ttsim(site, "1.11.2", for_ttnn="0.90.0")
    monkeypatch.setattr(TtnnInstall, "version", "0.91.0.dev3")
    write_executable(tmp_path / "ttnn/tt_metal/ttsim-version", "v1.11.2\n")
    assert main(["setup"]) == 0
    assert "ttsim  1.11.2" in doctor(capsys)


def test_githubs_token_goes_only_to_githubs_api(site, monkeypatch):
    monkeypatch.setenv("GITHUB_TOKEN", "made-up")
    assert (main(["setup"]), (site / "authorised").exists()) == (0, False)
    monkeypatch.setattr("opvary.targets.install._GITHUB_API", os.environ["OPVARY_GITHUB_API_URL"])
    monkeypatch.delenv("OPVARY_GITHUB_API_URL")
    assert main(["setup", "--ttsim-tag", "v1.10.0"]) == 0
    assert (
        site / "authorised"
    ).read_text() == "/repos/tenstorrent/ttsim/releases/tags/v1.10.0 Bearer made-up"


def test_an_old_glibc_is_named_as_the_reason_for_no_ttnn(monkeypatch):
    machine = SimpleNamespace(machine=lambda: "x86_64", libc_ver=lambda: ("glibc", "2.31"))
    monkeypatch.setattr("opvary.targets.choice.platform", machine)
    monkeypatch.setattr("opvary.targets.choice.sys", SimpleNamespace(platform="linux", version_info=(3, 12)))
    assert "needs glibc 2.34, and this machine has 2.31" in missing_ttnn()
