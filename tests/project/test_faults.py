"""Kills, crowds, damage and full disks never give a wrong or partial bundle."""

import contextlib
import errno
import os
import random
import signal
import subprocess
import time

import pytest

import buildsys
from buildsys.cache.jobs import run_jobs
from buildsys.cache.store import Cache, key_of
from buildsys.ir.target import Job
from buildsys.system.atomic import replacing
from tests.project.conftest import ROOT, SCALE, Project, finish

EARLIER = (ROOT / "tests" / "runtime" / "format1.zip").read_bytes()


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("BUILDSYS_CACHE", str(tmp_path / "cache"))
    return Cache.from_environment()


@pytest.fixture
def small(tmp_path):
    """A project, with the bundle that it should give. Ask for it before `cache`, so that that stays empty."""
    project = Project(tmp_path / "project", SCALE)
    project.expected = buildsys.build(project.recipe, tmp_path / "expected.bundle", lock=False).read_bytes()
    return project


def test_builds_killed_at_random_moments(small, cache, tmp_path):
    started = time.monotonic()
    finish(small.start("build", "net.yaml", BUILDSYS_CACHE=tmp_path / "other cache"))
    duration, moments = time.monotonic() - started, random.Random(0)
    small.lock.unlink()
    small.bundle.write_bytes(EARLIER)
    for _ in range(6):
        process = small.start("build", "net.yaml", TMPDIR=tmp_path)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(duration * moments.uniform(0.4, 1))
        if process.returncode is None:
            os.killpg(process.pid, signal.SIGKILL)
        process.communicate()
        assert small.bundle.read_bytes() in (EARLIER, small.expected)
    finish(small.start("build", "net.yaml"))
    assert small.bundle.read_bytes() == small.expected


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("has_nameless_files", [True, False])
def test_what_a_killed_writer_left_is_removed_but_not_what_a_live_one_holds(tmp_path, monkeypatch, has_nameless_files):
    if not has_nameless_files:
        monkeypatch.setattr(os, "O_TMPFILE", os.O_DIRECTORY)  # which is what the flag means to a kernel without them
    path = tmp_path / "file"
    path.write_bytes(b"old")
    if not (child := os.fork()):
        with replacing(tmp_path / "another file"):
            os.kill(os.getpid(), signal.SIGKILL)
    os.waitpid(child, 0)
    assert path.read_bytes() == b"old" and len(list(tmp_path.iterdir())) == (1 if has_nameless_files else 2)
    with replacing(path) as slow:
        slow.write(b"slow"), slow.flush()
        with replacing(path) as quick:
            quick.write(b"quick")
    assert path.read_bytes() == b"slow" and list(tmp_path.iterdir()) == [path]


def test_four_builds_at_once_on_a_cache_too_small_for_them(small, cache):
    for process in [small.start("build", "net.yaml", BUILDSYS_CACHE_LIMIT="4K") for _ in range(4)]:
        finish(process)
    assert small.bundle.read_bytes() == small.expected
    buildsys.build(small.recipe, small.bundle, frozen=True)


@pytest.mark.parametrize("damage", ["flip", "truncate", "swap"])
def test_damaged_cache_entries_are_made_again(small, cache, damage):
    buildsys.build(small.recipe, small.bundle)
    paths = [entry.path for entry in cache.entries()]
    contents = [path.read_bytes() for path in paths]
    for path, own, other in zip(paths, contents, contents[1:] + contents[:1], strict=True):
        path.write_bytes({"flip": own[:-1] + bytes([own[-1] ^ 1]), "truncate": own[:-9], "swap": other}[damage])
    assert not any(cache.get(path.name) for path in paths)
    assert buildsys.build(small.recipe, small.bundle).read_bytes() == small.expected
    assert all(cache.get(path.name) for path in paths)


@pytest.mark.parametrize("warm", [False, True], ids=["while compiling", "while writing the bundle"])
def test_running_out_of_room(small, cache, warm):
    """A limit on the size of files cuts writes short as a full disk does, and needs no mount."""
    if warm:
        buildsys.build(small.recipe, small.folder / "other.bundle")
    small.bundle.parent.mkdir()
    small.bundle.write_bytes(EARLIER)
    limit = ("sh", "-c", f'ulimit -c 0; ulimit -f {len(small.expected) // 1024 if warm else 1}; exec "$@"', "sh")
    printed = finish(small.start("build", "net.yaml", prefix=limit, PYTHONDONTWRITEBYTECODE=1), status=2)
    assert "File too large" in printed and "Traceback" not in printed
    assert [path.read_bytes() for path in small.bundle.parent.iterdir()] == [EARLIER]
    assert buildsys.build(small.recipe, small.bundle).read_bytes() == small.expected


def test_a_disk_that_is_found_full_only_at_the_end(small, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(buildsys.BuildError, match="No space left"):
        buildsys.build(small.recipe, small.bundle)
    assert not list(small.bundle.parent.iterdir()) and not small.lock.exists()


def test_a_cache_that_cannot_be_written_only_costs_time(small, cache):
    cache.folder.write_text("a file in the way")
    assert buildsys.build(small.recipe, small.bundle).read_bytes() == small.expected


def test_the_cache_drops_what_was_used_longest_ago_and_nothing_else(cache, cli):
    keys = [key_of(name) for name in "abcd"]
    for age, key in enumerate(keys):
        cache.put(key, bytes(1000))
        os.utime(cache.entries()[-1].path, (age, age))
    cache.get(keys[0])
    stranger = cache.entries()[0].path.with_name("notes.txt")
    stranger.write_text("not ours")
    cache.trim(2500)
    assert [bool(cache.get(key)) for key in keys] == [True, False, False, True]
    assert "in 2 entries" in cli("cache", "info")
    cli("cache", "clean")
    assert not cache.entries() and stranger.exists()


def test_a_cache_that_keeps_growing_stays_near_its_limit(tmp_path):
    cache = Cache(tmp_path, 200_000)
    for number in range(400):
        cache.put(key_of(str(number)), bytes(1000))
    assert 0.95 * cache.limit < sum(entry.bytes for entry in cache.entries()) < 1.05 * cache.limit


def test_a_job_is_cached_under_all_that_affects_it(cache):
    def job(toolchain="sh 1", script="cat in > out; echo $$ >> out; echo noisy", content="a", **more):
        return Job(toolchain, ("sh",), ("-c", script), {"in": content}, "out", **more)

    different = [job(), job(toolchain="sh 2"), job(content="b"), job(script="echo $$ > out")]
    results = run_jobs(different)
    assert len(set(results)) == 4 and run_jobs(different[::-1]) == results[::-1]
    with pytest.raises(buildsys.BuildError, match="reported 'noisy'"):
        run_jobs([job(forbidden=("nois.",))])
