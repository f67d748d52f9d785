"""The cache's size limit: what is dropped, and what never is."""

import errno
import fcntl
import os
import time

import pytest

from opkit.build import cache_limit
from opkit.build.cache import Cache, digest
from opkit.cli import doctor, main
from opkit.errors import UsageError

HOUR = 3600


@pytest.fixture(autouse=True)
def room_for_three(monkeypatch):
    monkeypatch.setenv("OPKIT_CACHE_LIMIT", "35K")


def store(name, key=""):
    return Cache().store(name, digest(name, key), ".ptx", name.encode() * 10_000, {})


def find(name):
    return Cache().find(name, digest(name, ""), ".ptx")


def wait(cache, seconds):
    for path in cache.iterdir():
        os.utime(path, (path.stat().st_mtime - seconds,) * 2)


def fill(cache, names):
    for name in names:
        store(name)
        wait(cache, 2 * HOUR)


def held(cache, suffix=".ptx"):
    return "".join(sorted(path.name[0] for path in cache.glob(f"?-*{suffix}")))


def test_the_least_recently_used_goes_with_all_its_records(cache):
    fill(cache, "ab")
    store("b", "another key for the same code")
    fill(cache, "c")
    assert find("a")
    wait(cache, 2 * HOUR)
    store("d")
    assert held(cache) == held(cache, ".entry") == "acd"
    assert find("b") is None and store("b") == find("b")[0]


def test_what_was_used_within_the_hour_stays_even_over_the_limit(cache):
    fill(cache, "abc")
    assert all(map(find, "abc"))
    wait(cache, HOUR - 60)
    store("d")
    assert held(cache) == "abcd"


@pytest.mark.parametrize("use", [find, store])
def test_an_entry_used_after_it_was_chosen_stays(cache, monkeypatch, use):
    fill(cache, "abc")
    entries = cache_limit._entries
    monkeypatch.setattr(cache_limit, "_entries", lambda files: (entries(files), use("a"))[0])
    store("d")
    assert held(cache) == "acd"


def test_nobody_can_mark_an_entry_while_it_is_dropped(cache, monkeypatch):
    fill(cache, "abc")
    unlink, kept_out = type(cache).unlink, []

    def watched(path, **options):
        if path.suffix == ".ptx":
            with open(cache / "size.lock") as lock, pytest.raises(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            kept_out.append(path.name[0])
        unlink(path, **options)

    monkeypatch.setattr(type(cache), "unlink", watched)
    store("d")
    assert kept_out == ["a"]


def test_other_files_are_neither_counted_nor_dropped(cache):
    stamp, copy = "0" * 32, store("a").with_suffix(".bak")
    others = [copy, *(cache / name for name in ("notes.ptx", f"mine-{stamp}.ptx", f"mine-{stamp}.entry"))]
    for path in others:
        path.write_bytes(b"mine" * 20_000)
    wait(cache, 2 * HOUR)
    fill(cache, "bcd")
    assert held(cache) == "bcd" and all(path.exists() for path in others)
    assert 30_000 < cache_limit.size_of(cache) < 30_200


def test_hits_and_quick_stores_measure_and_write_nothing(cache, monkeypatch):
    store("a")
    for name in ("scandir", "utime"):
        monkeypatch.setattr(os, name, None)
    assert find("a") and store("b") == find("b")[0]
    monkeypatch.undo()


def test_a_read_only_cache_serves_what_it_holds(cache, monkeypatch):
    def refuse(*args):  # a mode would not stop root
        raise OSError(errno.EROFS, "Read-only file system")

    fill(cache, "a")
    monkeypatch.setattr(os, "utime", refuse)
    monkeypatch.setattr(cache_limit, "open", refuse, raising=False)
    assert time.time() - find("a")[0].stat().st_mtime > HOUR


def test_the_limit_is_read_from_the_environment(cache, monkeypatch):
    for text, size in {"": 2**31, "500M": 500 * 2**20, "1.5 GiB": 3 * 2**29, "4gb": 2**32, "none": None}.items():
        monkeypatch.setenv("OPKIT_CACHE_LIMIT", text)
        assert Cache().limit == size
    fill(cache, "abcd")
    assert held(cache) == "abcd"
    for text in ("500", "0G", "-1G", "lots", "1e3M", "9" * 400 + "G"):
        monkeypatch.setenv("OPKIT_CACHE_LIMIT", text)
        with pytest.raises(UsageError, match=f"OPKIT_CACHE_LIMIT is '{text}'.*500M"):
            Cache()


def test_doctor_shows_the_size_and_the_limit(cache, monkeypatch, capsys):
    store("a")
    found = next(each for each in doctor._findings() if each.name == "cache")
    assert found.text == f"{cache} (9.8 KiB, with a limit of 35.0 KiB)"
    monkeypatch.setenv("OPKIT_CACHE_LIMIT", "lots")
    assert main(["doctor"]) == 1
    assert "PROBLEM: OPKIT_CACHE_LIMIT is 'lots'" in capsys.readouterr().out
