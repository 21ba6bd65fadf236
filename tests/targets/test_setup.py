"""`opvary setup` against a release server on loopback, and what `doctor` then says."""

import functools
import hashlib
import http.server
import json
import platform
import tarfile
import threading

import pytest

from opvary.cli import main
from opvary.targets.environment import environment
from opvary.targets.stack import COMPILER, Ttnn

LIBRARY = b"\x7fELF a simulator, with libttsim_init"
SFPI_ASSET = f"tenstorrent/sfpi/releases/download/7.0.1/sfpi_7.0.1_{platform.machine()}_debian.txz"
TTSIM_NAME = "libttsim_bh_aarch64.so" if platform.machine() == "aarch64" else "libttsim_bh.so"
TTSIM_ASSET = f"tenstorrent/ttsim/releases/download/v1.10.0/{TTSIM_NAME}"


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    path.chmod(0o755)
    return path


def make_sfpi(folder, version="7.0.1"):
    put(folder / COMPILER, f"#!/bin/sh\necho 'riscv-tt-elf-g++ (tenstorrent/sfpi:{version}[1]) 15.1.0'\n")
    return folder


@pytest.fixture
def site(tmp_path, monkeypatch):
    """The served folder. The machine has a ttnn wheel, and nothing else yet."""
    site = tmp_path / "site"
    with tarfile.open(put(site / SFPI_ASSET, b""), "w:xz") as archive:
        archive.add(make_sfpi(tmp_path / "built"), "sfpi")
    put(site / TTSIM_ASSET, LIBRARY)
    asset = {"name": TTSIM_NAME, "digest": f"sha256:{hashlib.sha256(LIBRARY).hexdigest()}"}
    put(site / "repos/tenstorrent/ttsim/releases/tags/v1.10.0", json.dumps({"assets": [asset]}))
    checksum = hashlib.sha256((site / SFPI_ASSET).read_bytes()).hexdigest()
    release = f"sfpi_version='7.0.1'\nsfpi_{platform.machine()}_debian_txz_hash='{checksum}'\n"
    put(tmp_path / "ttnn/tt_metal/sfpi-version", release)

    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=site)
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    monkeypatch.setattr(Ttnn, "find", lambda: Ttnn(tmp_path / "ttnn"))
    monkeypatch.setattr("opvary.targets.stack.SYSTEM_SFPI", tmp_path / "none")
    for name in ("OPVARY_GITHUB_URL", "OPVARY_GITHUB_API_URL"):
        monkeypatch.setenv(name, f"http://127.0.0.1:{server.server_port}")
    for name in ("TT_METAL_SIMULATOR", "TT_METAL_RUNTIME_ROOT"):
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
    put(site / asset, (site / asset).read_bytes()[:-1])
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
    assert {it.name for it in (tmp_path / "ttnn").iterdir()} == {"tt_metal"}


def test_a_source_build_is_used_as_it_is(site, tmp_path, monkeypatch):
    make_sfpi(tmp_path / "tt-metal/runtime/sfpi")
    package = put(tmp_path / "tt-metal/ttnn/ttnn/__init__.py", "").parent
    monkeypatch.setattr(Ttnn, "find", lambda: Ttnn(package))
    monkeypatch.setenv("TT_METAL_SIMULATOR", "left over")
    assert not {"TT_METAL_RUNTIME_ROOT", "TT_METAL_SIMULATOR"} & set(environment("card", "blackhole"))
    before = Ttnn(package).library_hash()
    put(tmp_path / "tt-metal/tt_metal/hw/kernel.cpp", "edited")
    assert Ttnn(package).library_hash() != before
