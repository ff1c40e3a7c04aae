"""Traces in the forms in which they are published."""

import bz2
import gzip
import io
import json
import lzma
import os
import tarfile

import pytest
from support.commands import run

from sgl_dsv4_pools.geometry.errors import ConfigError
from sgl_dsv4_pools.planning.replay import trace_files
from sgl_dsv4_pools.planning.replay.traces import read_conversations

SHARED, LENGTHS = 3072, (5000, 6100, 7777)


def ids(prompt, length, block, has_part_block=True):
    """The prompts have their first `SHARED` tokens in common."""
    count = -(-length // block) if has_part_block else length // block
    return [at if (at + 1) * block <= SHARED else 10**6 * (prompt + 1) + at for at in range(count)]


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def request_lines(block, has_part_block=True):
    return lines(
        {"input_length": length, "hash_ids": ids(at, length, block, has_part_block)}
        for at, length in enumerate(LENGTHS)
    )


def conversation(*requests):
    return {"requests": list(requests) or [request(0)]}


def request(time_s, tokens=512):
    return {"t": time_s, "in": tokens, "out": 1, "hash_ids": list(range(tokens // 64))}


def read(tmp_path, data, name="t.jsonl"):
    (tmp_path / name).write_bytes(data)
    return read_conversations(tmp_path / name)


@pytest.mark.parametrize("has_part_block", [True, False])
@pytest.mark.parametrize("block", [1, 16, 48, 64, 96, 256, 384, 512, 1024])
def test_the_block_size_follows_from_the_count_of_ids(block, has_part_block, tmp_path):
    (turns,) = read(tmp_path, request_lines(block, has_part_block))
    assert [turn.pages for turn in turns] == [n // block * block // 256 for n in LENGTHS]
    assert [turn.branch.start * 256 for turn in turns] == [0, SHARED, SHARED]


def test_a_turn_goes_on_from_a_part_filled_block(tmp_path):
    turns = (
        {"input_length": 1324, "hash_ids": [1, 2, 3]},
        {"input_length": 2048, "hash_ids": [1, 2, 4, 5]},
    )
    ((first, second),) = read(tmp_path, lines(turns))
    assert (first.branch is second.branch, first.pages, second.pages) == (True, 4, 8)


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("t.jsonl.gz", gzip.compress),
        ("t", gzip.compress),
        ("t.jsonl", lambda data: data.decode().replace("\n", "\r\n\r\n").encode("utf-16")),
        (
            "t.json",
            lambda data: json.dumps(list(map(json.loads, data.splitlines())), indent=1).encode(),
        ),
    ],
)
def test_saved_otherwise_it_reads_the_same(name, save, tmp_path):
    (turns,) = read(tmp_path, save(request_lines(64)), name)
    assert [(turn.prompt_tokens, turn.branch.start) for turn in turns] == list(
        zip(LENGTHS, (0, 12, 12), strict=True)
    )


def test_a_conversation_a_line_has_ids_of_its_own(tmp_path):
    (one,), (other,) = read(tmp_path, lines([conversation()] * 2))
    assert one.branch is not other.branch


@pytest.mark.parametrize("start_s", [0, 500])
def test_a_sub_agent_is_timed_from_its_start_or_the_traces(start_s, tmp_path):
    agent = {"t": 500} | conversation(request(start_s), request(start_s + 7))
    (turns,) = read(tmp_path, lines([conversation(request(0), agent, request(600))]))
    assert [turn.time_s for turn in turns] == [0, 500, 507, 600]


def test_members_of_the_same_name_and_files_beside_them_are_all_read(tmp_path):
    data = lines([conversation()])
    for name in ("a.tar.gz", "b.tgz"):
        with tarfile.open(tmp_path / name, "w:gz") as archive:
            for _ in range(2):
                (member := tarfile.TarInfo("1.json")).size = len(data)
                archive.addfile(member, io.BytesIO(data))
    (tmp_path / "1.json").write_bytes(data)
    assert len(read_conversations(tmp_path)) == 5


def test_json_lines_may_be_longer_than_one_value(tmp_path, monkeypatch):
    monkeypatch.setattr(trace_files, "RECORD_LIMIT_MIB", 1)
    assert len(read(tmp_path, request_lines(1) * 12)[0]) == 36
    with pytest.raises(ConfigError, match="over the limit of 1 MiB"):
        read(tmp_path, b"[\n" + b"0,\n" * (1 << 20))


def test_too_much_is_refused_by_its_size_before_any_is_parsed(tmp_path):
    for name in ("a.json", "b.json"):
        (tmp_path / name).touch()
        os.truncate(tmp_path / name, 600 << 20)
    with pytest.raises(ConfigError, match="1024 MiB in all"):
        read_conversations(tmp_path)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (gzip.compress(request_lines(64))[:-30], "Is the file whole"),
        (request_lines(64) + b'{"input_length": 9', "t.jsonl:4 is not valid JSON"),
        (request_lines(64) * 2 + request_lines(16), "t.jsonl:7: 313 hash_ids"),
    ],
    ids=range(3),
)
def test_what_cannot_be_read_is_named(data, cause, tmp_path):
    with pytest.raises(ConfigError, match=cause):
        read(tmp_path, data)


@pytest.mark.parametrize("is_archive", [False, True])
def test_each_file_of_a_folder_is_read_or_named(is_archive, tmp_path):
    (path := tmp_path / "traces").mkdir()
    packers = {"xz": lzma.compress, "bz2": bz2.compress, "zst": bytes}
    for suffix, pack in packers.items():
        (path / f"t.jsonl.{suffix}").write_bytes(pack(request_lines(64)))
    (path / ".hidden").touch()
    if is_archive:
        with tarfile.open(tmp_path / "t.tar", "w") as archive:
            archive.add(path, ".")
        path = tmp_path / "t.tar"
    result = run("plan", "--json", "--model", "flash", "--tokens", "1M", "--trace", path)
    skipped, shared = result.json["notes"]
    assert ("t.jsonl.zst" in skipped, ".hidden" in skipped) == (True, False)
    assert "2 Mooncake files share their hash_ids" in shared


def session_line(name, tokens, first_id=None, **more):
    line = {"session_id": name, "input_length": tokens, "output_length": 100} | more
    count = -(-tokens // 512)
    return line if first_id is None else line | {"hash_ids": [*range(first_id, first_id + count)]}


@pytest.mark.parametrize("later_ids", [500, None])
def test_a_sessions_lines_add_to_its_context(later_ids, tmp_path):
    firsts = [session_line(name, 2048, 0, timestamp=0) for name in ("a", 7)]
    seconds = [session_line(name, 1000, later_ids, delay=2500) for name in ("a", 7)]
    one, other = read(tmp_path, lines(firsts + seconds))
    assert [(turn.prompt_tokens, turn.time_s) for turn in one] == [(2048, 0), (3148, 2.5)]
    # The two share their first prompt, and nothing after their different answers.
    assert one[0].branch is one[1].branch is other[0].branch
    assert (other[1].branch.start, other[1].pages) == (8, 12)


def test_a_sessions_lines_may_hold_whole_prompts(tmp_path):
    (turns,) = read(tmp_path, lines(session_line("a", tokens, 0) for tokens in (2048, 3072)))
    assert [turn.prompt_tokens for turn in turns] == [2048, 3072]


def test_recorded_prompts_of_one_session_need_share_nothing(tmp_path):
    recorded = (session_line("user", 2048, 10 * at, timestamp=at) for at in range(3))
    (turns,) = read(tmp_path, lines(recorded))
    assert [turn.prompt_tokens for turn in turns] == [2048] * 3
