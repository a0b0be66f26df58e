"""The result store and the journal, interrupted at every point."""

import itertools
import json
from contextlib import suppress
from pathlib import Path

import pytest

from gpudcis.batch.monitoring.heartbeat import Heartbeat, read_heartbeat, write_heartbeat
from gpudcis.batch.state.journal import Journal, JournalEntry
from gpudcis.batch.state.metadata import ResultMetadata, read_metadata, write_metadata
from gpudcis.batch.state.store import ResultStore
from gpudcis.errors import InputError


class SimulatedKill(BaseException):
    pass


def stage_result(store, text):
    directory = store.allocate_staging_directory()
    directory.mkdir(parents=True)
    for name in ("result.json", "regions.csv"):
        (directory / name).write_text(text)
    sizes = dict.fromkeys(("result.json", "regions.csv"), len(text))
    values = {"source": "a.svs", "fingerprint": text, "sha256": "0", "analysis_key": "", "report_key": ""}
    write_metadata(directory, ResultMetadata(**values, failed=False, files=sizes))
    return directory


def test_kill_at_any_rename_leaves_old_or_new_result(tmp_path, monkeypatch):
    rename, versions = Path.rename, set()
    for rename_count in itertools.count():
        store, remaining = ResultStore(tmp_path / str(rename_count)), iter(range(rename_count))
        store.try_lock()
        store.publish_result(stage_result(store, "old"), "x/a.svs")
        directory = store.output_directory / "x/a.svs"
        (directory / "notes.txt").write_text("mine")

        def rename_until_killed(*paths, remaining=remaining):
            if next(remaining, None) is None:
                raise SimulatedKill
            return rename(*paths)

        completed = False
        with monkeypatch.context() as patch, suppress(SimulatedKill):
            patch.setattr(Path, "rename", rename_until_killed)
            store.publish_result(stage_result(store, "new"), "x/a.svs")
            completed = True
        store.recover_transactions()
        store.unlock()
        version = read_metadata(directory).fingerprint
        assert [(directory / name).read_text() for name in ("result.json", "regions.csv")] == [version] * 2
        assert (directory / "notes.txt").read_text() == "mine"
        assert not list((store.state_directory / "drafts").iterdir())
        versions.add(version)
        if completed:
            break
    assert versions == {"old", "new"}


def test_truncated_journal_keeps_complete_lines_and_accepts_more(tmp_path):
    journal, path = Journal(tmp_path), tmp_path / "ledger.jsonl"
    sizes = {}
    for name in ("a", "b\n\udcff"):
        journal.put_entry(JournalEntry(name=name, row={"slide": name, "status": "ok"}))
        journal.flush()
        sizes[name] = path.stat().st_size
    content = path.read_bytes()
    for length in range(1, len(content) + 1):
        path.write_bytes(content[:length])
        journal = Journal(tmp_path)
        journal.put_entry(JournalEntry(name="c"))
        journal.flush()
        assert {entry.name for entry in Journal(tmp_path)} == {
            "c",
            *(name for name, size in sizes.items() if size <= length),
        }


def test_journal_is_compacted(tmp_path):
    journal = Journal(tmp_path)
    for count in range(3000):
        journal.put_entry(JournalEntry(name="a", unfinished_count=count))
        journal.flush()
    assert len((tmp_path / "ledger.jsonl").read_text().splitlines()) < 1100
    assert Journal(tmp_path).get_entry("a").unfinished_count == 2999


def test_format_1_opens_and_newer_format_is_refused(tmp_path):
    entry = {"name": "a", "row": {"slide": "a", "status": "ok"}, "settled": "k", "fingerprint": "f", "has_folder": True}
    metadata = {"source": "/a", "fingerprint": "f", "sha256": "0", "analysis_key": "a", "report_key": "r"}

    def write_files(version):
        lines = [{"format": version}, {**entry, "trial": None, "starts": 0}]
        (tmp_path / "ledger.jsonl").write_text("\n".join(map(json.dumps, lines)))
        (tmp_path / ".receipt.json").write_text(
            json.dumps({"format": version, **metadata, "failed": False, "files": {}})
        )

    write_files(1)
    assert [item.model_dump() for item in Journal(tmp_path)] == [JournalEntry(**entry).model_dump()]
    assert read_metadata(tmp_path).source == "/a"
    write_files(2)
    for read in (Journal, read_metadata):
        with pytest.raises(InputError, match="newer release"):
            read(tmp_path)


def test_stale_heartbeat_is_problem(tmp_path):
    locked_store = ResultStore(tmp_path)
    locked_store.try_lock()
    write_heartbeat(locked_store, Heartbeat(command="watch"))
    assert read_heartbeat(ResultStore(tmp_path)).problem is None
    write_heartbeat(locked_store, Heartbeat(command="watch", updated=Heartbeat(command="watch").updated - 600))
    assert "heartbeat timeout" in read_heartbeat(ResultStore(tmp_path)).problem
    locked_store.unlock()
    assert read_heartbeat(ResultStore(tmp_path)) is None
