"""The format of the jti log, and the detection and repair of damage to its file."""

import json
import os
import threading

import pytest

from inboxstore import DamagedStoreError, JtiStore
from inboxstore._cli.main import main
from support import (
    UNTIL_MS,
    copy_store,
    make_private_directory,
    needs_posix,
    snapshot_directory,
    write_private,
)

FORMAT_1_HEADER = b'{"format":1,"pruned_until_ms":0}\n'


@pytest.fixture
def log_path(directory):
    return directory / "jti.jsonl"


@pytest.fixture
def closed_log_data(directory, log_path, clock):
    with JtiStore(directory, clock=clock) as jtis:
        for jti in "abc":
            jtis.claim(jti, UNTIL_MS, event_id="event")
    return log_path.read_bytes()


def assert_log_rejected(directory):
    original_snapshot = snapshot_directory(directory)["jti.jsonl"]
    with pytest.raises(DamagedStoreError, match=r"jti\.jsonl: .*inboxstore repair"):
        JtiStore(directory).seen("a")
    assert snapshot_directory(directory)["jti.jsonl"] == original_snapshot


def test_log_file_has_the_expected_content(open_jtis, log_path):
    with open_jtis() as jtis:
        jtis.claim("j\n\ud800", UNTIL_MS + 0.5, event_id=7)
        assert [json.loads(line)["crc"] for line in log_path.read_text().strip().split("\n")]
    assert log_path.read_text() == (
        '{"format":2,"pruned_until_ms":0,"batches":           1,"crc":"1ef74347"}\n'
        '{"batch":1,"rows":[["j\\n\\ud800",1800000600000.5,"7"]],"crc":"633739b1"}\n'
    )


@pytest.mark.slow
def test_truncation_at_any_length_is_detected(directory, log_path, closed_log_data):
    for length in range(len(closed_log_data) - 1):  # The last byte is a newline, which carries no data.
        log_path.write_bytes(closed_log_data[:length])
        assert_log_rejected(directory)


@pytest.mark.slow
def test_flipped_bit_is_detected_in_every_byte(directory, log_path, closed_log_data):
    for offset in range(len(closed_log_data)):
        for bit in {0, offset % 8, 5}:
            log_path.write_bytes(
                closed_log_data[:offset]
                + bytes([closed_log_data[offset] ^ 1 << bit])
                + closed_log_data[offset + 1 :]
            )
            assert_log_rejected(directory)


@pytest.mark.slow
@pytest.mark.parametrize("padding_byte", [b"\0", b" "])
def test_tail_overwritten_with_padding_is_detected(directory, log_path, closed_log_data, padding_byte):
    for length in range(len(closed_log_data) - 1):
        log_path.write_bytes(closed_log_data[:length].ljust(len(closed_log_data), padding_byte))
        assert_log_rejected(directory)


@pytest.mark.parametrize("line_indexes", [[0, 1, 3], [0, 2, 1, 3], [0, 1, 1, 3], [1, 2, 3]])
def test_missing_reordered_or_repeated_lines_are_detected(directory, log_path, closed_log_data, line_indexes):
    lines = closed_log_data.splitlines(keepends=True)
    log_path.write_bytes(b"".join(lines[index] for index in line_indexes))
    assert_log_rejected(directory)


def test_format_2_header_relabelled_as_format_1_is_rejected(directory, log_path, closed_log_data):
    log_path.write_bytes(closed_log_data.replace(b'"format":2', b'"format":1').splitlines(keepends=True)[0])
    assert_log_rejected(directory)


def test_header_counts_all_batches_before_the_store_is_closed(jtis, directory, tmp_path):
    jtis.claim("a", UNTIL_MS)
    copy_directory = copy_store(directory, tmp_path / "copy")
    (copy_directory / "jti.jsonl").write_bytes(
        (copy_directory / "jti.jsonl").read_bytes().partition(b'{"batch":1')[0]
    )
    assert_log_rejected(copy_directory)


def test_deleted_log_is_detected_and_repair_creates_a_new_log(
    directory, log_path, closed_log_data, clock, capsys
):
    log_path.unlink()
    with pytest.raises(DamagedStoreError, match=r"jti\.jsonl: is missing"):
        JtiStore(directory).seen("a")
    assert [main([command, str(directory)]) for command in ("check", "repair", "check")] == [1, 0, 0]
    assert "can be replayed" in capsys.readouterr().out
    with JtiStore(directory, clock=clock) as jtis:
        assert jtis.claim("a", UNTIL_MS)


def test_repair_keeps_the_complete_rows_of_a_truncated_line(open_jtis, directory, log_path):
    make_private_directory(directory)
    write_private(
        log_path,
        FORMAT_1_HEADER + json.dumps([[str(index), UNTIL_MS, None] for index in range(1000)]).encode(),
    )
    with open_jtis():
        pass
    os.truncate(log_path, log_path.stat().st_size - 30)
    assert_log_rejected(directory)
    assert main(["repair", str(directory)]) == 0
    assert sum(map(open_jtis().seen, map(str, range(1000)))) == 999


@pytest.mark.parametrize("tail", [b'{"batch":4,"rows":[["d",18', b"\0\0\0\0}\n", b"[[1,2,3]]\n"])
def test_incomplete_write_is_discarded_and_logged(open_jtis, log_path, closed_log_data, caplog, tail):
    log_path.write_bytes(closed_log_data + tail)
    with open_jtis() as jtis:
        assert jtis.claim("d", UNTIL_MS)
    assert caplog.text.count("unfinished write") == 1
    assert all(map(open_jtis().seen, "abcd"))
    assert caplog.text.count("unfinished write") == 1


def test_a_copy_of_a_running_store_opens(directory, tmp_path, clock):
    claimed_jtis, is_done = [], threading.Event()

    def claim_until_done():
        while not is_done.is_set():
            jtis.claim(jti := str(len(claimed_jtis)), UNTIL_MS)
            claimed_jtis.append(jti)

    with JtiStore(directory, clock=clock) as jtis:
        claim_thread = threading.Thread(target=claim_until_done)
        claim_thread.start()
        try:
            for index in range(20):
                claimed_before_copy = claimed_jtis.copy()
                with JtiStore(copy_store(directory, tmp_path / str(index)), clock=clock) as copied_store:
                    assert all(map(copied_store.seen, claimed_before_copy))
        finally:
            is_done.set()
            claim_thread.join()
    assert claimed_jtis


@needs_posix
def test_oversized_log_is_rejected_without_a_full_read(directory, log_path, closed_log_data):
    log_path.write_bytes(closed_log_data[:-20])
    os.truncate(log_path, 2**36)
    with pytest.raises(DamagedStoreError, match="a line of 16 MiB or more"):
        JtiStore(directory).seen("a")


@pytest.mark.parametrize(
    ("lines", "expected_jtis"),
    [
        (b'[["a",%d,null]]\n\n[["b",%d,"e"]]', "ab"),
        (b'[["a",%d,null],["b",%d,nu', "a"),
        (b'[["",%d,null],["a",%d,null]]\n[]\n', "a"),
    ],
    ids=["no final newline", "truncated", "an empty jti"],
)
def test_format_1_is_migrated_to_format_2(open_jtis, directory, log_path, lines, expected_jtis):
    make_private_directory(directory)
    write_private(log_path, FORMAT_1_HEADER + lines % (UNTIL_MS, UNTIL_MS))
    for _ in range(2):
        with open_jtis() as jtis:
            assert "".join(filter(jtis.seen, "ab")) == expected_jtis
        assert log_path.read_bytes().startswith(b'{"format":2,')


def test_damage_before_the_last_line_of_format_1_is_rejected(directory, log_path):
    make_private_directory(directory)
    write_private(log_path, FORMAT_1_HEADER + b"{}\n[]\n")
    assert_log_rejected(directory)
