"""Workers pass compiled kernels to each other, and never half of one."""

import os
import shutil

import pytest

from opvary.targets.environment import CacheSlot, environment
from opvary.targets.stack import TtnnInstall


@pytest.fixture
def first(tmp_path, monkeypatch):
    """A live slot, with a kernel built long ago and one built just now."""
    monkeypatch.setenv("TT_METAL_CACHE", str(tmp_path))
    slot = CacheSlot("sim")
    for name in ("old", "new"):
        binary = slot.path / "key" / "kernels" / name / "1" / "brisc" / "brisc.elf"
        binary.parent.mkdir(parents=True)
        binary.write_text(name)
    os.utime(binary.parents[3] / "old" / "1" / "brisc" / "brisc.elf", (0, 0))
    yield slot
    slot.release()


def kernels_of(slot):
    slot.release()
    return sorted(path.read_text() for path in slot.path.glob("key/kernels/*/1/brisc/brisc.elf"))


def test_a_live_worker_shares_only_finished_kernels(first):
    second = CacheSlot("sim")
    assert second.path != first.path
    assert kernels_of(second) == ["old"]


def test_an_idle_slot_shares_every_kernel(first):
    first.release()
    first.path.rename(first.path.with_name("1"))
    assert kernels_of(CacheSlot("sim")) == ["new", "old"]


def test_a_copy_that_is_cut_short_leaves_no_kernel(first, monkeypatch):
    def cut_short(source, target, **_):
        (target / "brisc").mkdir(parents=True)
        (target / "brisc" / "brisc.elf").write_text("o")
        raise OSError("No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(shutil, "copytree", cut_short)
        assert kernels_of(CacheSlot("sim")) == []
    assert kernels_of(CacheSlot("sim")) == ["old"]


def test_a_slot_that_cannot_be_locked_is_passed_over(first):
    first.release()
    first.path.with_name("7").mkdir()
    first.path.with_name("7.lock").mkdir()
    assert kernels_of(CacheSlot("sim")) == ["new", "old"]


def test_a_new_slot_gets_the_firmware_and_shares_binaries_on_disk(first):
    folder = first.path / "key" / "firmware" / "brisc"
    folder.mkdir(parents=True)
    for name in ("brisc.elf", "brisc.elf.dephash"):
        (folder / name).write_text(name)
        os.utime(folder / name, (0, 0))
    second = CacheSlot("sim")
    second.release()
    copied = second.path / "key" / "firmware" / "brisc"
    assert (copied / "brisc.elf").samefile(folder / "brisc.elf")
    assert (copied / "brisc.elf.dephash").read_text() == "brisc.elf.dephash"
    assert not (copied / "brisc.elf.dephash").samefile(folder / "brisc.elf.dephash")


@pytest.mark.parametrize(
    ("target", "watcher", "debug_info"), [("dry", False, "0"), ("dry", True, None), ("card", False, None)]
)
def test_debug_information_is_kept_only_where_it_is_read(target, watcher, debug_info):
    if TtnnInstall.find() is None:
        pytest.skip("ttnn is not installed")
    assert environment(target, "blackhole", watcher=watcher).get("TT_METAL_RISCV_DEBUG_INFO") == debug_info
