import json
import logging
import os
import re
import shutil
import subprocess
from datetime import timedelta

import pytest

from inboxstore import DamagedStoreError, InboxStore, StoreFailedError, StoreLockedError, UnsafePathError
from inboxstore._cli.main import main
from support import (
    IS_WINDOWS,
    UNTIL_MS,
    UUID_A,
    get_entry_path,
    make_entry,
    make_private_directory,
    make_token_entry,
    needs_posix,
    run_python,
    snapshot_directory,
    write_private,
)

ENTRY_FILE = f"entry-{UUID_A}.json"
STORE_FILES = [ENTRY_FILE, "inbox.lock", "jti.lock", "jti.jsonl", "jti.json"]


@pytest.fixture
def directory(tmp_path):
    return tmp_path / ("it's a $(store)" if IS_WINDOWS else "it's a $(store)\x1b")


@pytest.fixture
def reopen_stores(open_inbox, open_jtis, directory):
    """A function that opens and checks both stores. The setup creates all `STORE_FILES` in `directory`."""
    with open_inbox() as inbox, open_jtis() as jtis:
        inbox.add(make_token_entry(UUID_A, "t", 1))
        jtis.claim("j", UNTIL_MS)
    write_private(directory / "jti.json", b"{}")

    def reopen_stores(path=directory, **options):
        with open_inbox(path, **options) as inbox, open_jtis(path, **options) as jtis:
            assert inbox.get(UUID_A) == make_token_entry(UUID_A, "t", 1)
            assert jtis.seen("j")

    return reopen_stores


def run_suggested_command(error):
    assert str(error).isprintable()
    command = re.search("`(.*?)`", str(error))[1]
    return subprocess.run(["bash", "-c", command], check=True, capture_output=True, text=True).stdout


def test_constructor_makes_the_path_absolute_and_creates_nothing(
    open_any_store, tmp_path, monkeypatch, caplog
):
    monkeypatch.chdir(tmp_path)
    store = open_any_store("relative")
    assert not list(tmp_path.iterdir())
    monkeypatch.chdir("/")
    with caplog.at_level(logging.INFO, "inboxstore"), store:
        assert (tmp_path / "relative").is_dir()
    assert re.search(f"{re.escape(str(tmp_path / 'relative'))}.?: 0 (entries|rows)", caplog.text)


@needs_posix
@pytest.mark.parametrize("umask", [0, 0o777])
def test_modes_are_private_regardless_of_umask(open_inbox, open_jtis, tmp_path, umask):
    original_umask = os.umask(umask)
    try:
        open_inbox(tmp_path / "a/b/c").accept_many([make_entry("a"), make_entry("b")])
        open_jtis(tmp_path / "a/b/c").claim("j", UNTIL_MS)
    finally:
        os.umask(original_umask)
    modes = sorted(path.stat().st_mode for path in tmp_path.rglob("*"))
    assert modes == [0o040700] * 3 + [0o100600] * 6


@needs_posix
@pytest.mark.parametrize("name", ["", *STORE_FILES])
def test_permissive_mode_is_rejected_with_fix_command_or_restricted_on_request(
    reopen_stores, directory, name
):
    path = directory / name
    private_mode = path.stat().st_mode
    path.chmod(private_mode | 0o001)
    with pytest.raises(UnsafePathError, match=f"{name}' has mode 0[67]01") as error_info:
        reopen_stores()
    run_suggested_command(error_info.value)
    reopen_stores()
    path.chmod(0o660 if name else 0o2770)
    reopen_stores(fix_permissions=True)
    assert path.stat().st_mode == private_mode


@needs_posix
@pytest.mark.parametrize("name", STORE_FILES)
def test_symlinked_file_is_rejected_with_fix_command(reopen_stores, directory, tmp_path, name):
    (directory / name).symlink_to((directory / name).rename(tmp_path / "elsewhere"))
    with pytest.raises(UnsafePathError, match=f"{name}' is a symbolic link") as error_info:
        reopen_stores(fix_permissions=True)
    run_suggested_command(error_info.value)
    reopen_stores()


@needs_posix
@pytest.mark.parametrize("suffix", ["", "/", "/."])
def test_symlinked_directory_is_rejected_with_fix_command(reopen_stores, directory, tmp_path, suffix):
    (tmp_path / "link").symlink_to(directory)
    with pytest.raises(UnsafePathError, match="link is a symbolic link") as error_info:
        reopen_stores(f"{tmp_path}/link{suffix}", fix_permissions=True)
    reopen_stores(run_suggested_command(error_info.value).removesuffix("\n") + suffix)


@needs_posix
def test_symlinks_in_parent_directories_are_resolved_as_by_the_os(reopen_stores, directory, tmp_path):
    (tmp_path / "deep").mkdir()
    (tmp_path / "other").mkdir()
    (tmp_path / "deep/link").symlink_to(tmp_path / "other")
    reopen_stores(tmp_path / "deep/link/.." / directory.name)


@pytest.mark.parametrize("create_node", [os.mkdir] if IS_WINDOWS else [os.mkfifo, os.mkdir])
@pytest.mark.parametrize("name", STORE_FILES)
def test_non_regular_file_is_rejected(reopen_stores, directory, name, create_node):
    (directory / name).unlink()
    create_node(directory / name, 0o700)
    with pytest.raises(UnsafePathError, match=f"{name}' is not a regular file"):
        reopen_stores()


def test_regular_file_at_directory_path_is_rejected_with_fix_command(open_any_store, directory):
    directory.touch()
    store = open_any_store()
    with pytest.raises(UnsafePathError, match="is not a directory") as error_info, store:
        pass
    directory.unlink() if IS_WINDOWS else run_suggested_command(error_info.value)
    with store:
        assert directory.is_dir()


@needs_posix
def test_dangling_symlink_in_parent_path_raises_file_not_found(open_any_store, tmp_path):
    (tmp_path / "link").symlink_to("nowhere")
    with pytest.raises(FileNotFoundError), open_any_store(tmp_path / "link/store"):
        pass


@needs_posix
def test_another_users_directory_is_rejected(reopen_stores, monkeypatch):
    other_uid = os.geteuid() + 1
    monkeypatch.setattr(os, "geteuid", lambda: other_uid)
    with pytest.raises(UnsafePathError, match=r"belongs to another user.*chown"):
        reopen_stores(fix_permissions=True)


@pytest.mark.skipif(IS_WINDOWS or os.geteuid() != 0, reason="only root can change a file's owner")
@pytest.mark.parametrize("name", STORE_FILES)
def test_another_users_file_is_rejected(reopen_stores, directory, name):
    os.chown(directory / name, 12345, -1)
    with pytest.raises(UnsafePathError, match=f"{name}' belongs to another user"):
        reopen_stores(fix_permissions=True)


def test_unrelated_files_are_ignored(reopen_stores, directory):
    for name in ".DS_Store", f"{ENTRY_FILE}~", "entry-notes.json", ".tmp":
        (directory / name).write_text("junk")
        (directory / name).chmod(0o666)
    (directory / "lost+found").mkdir()
    original_paths = sorted(directory.iterdir())
    reopen_stores()
    assert sorted(directory.iterdir()) == original_paths


def test_each_store_deletes_only_its_own_temporary_files(open_inbox, open_jtis, directory):
    make_private_directory(directory)
    for open_store, remaining_name in (open_inbox, ".tmp-jti-1"), (open_jtis, ".tmp-1"):
        (directory / ".tmp-1").touch()
        (directory / ".tmp-jti-1").touch()
        with open_store():
            assert [path.name for path in directory.glob(".tmp-*")] == [remaining_name]


def test_directory_with_temporary_file_name_is_rejected(reopen_stores, directory):
    (directory / ".tmp-1").mkdir()
    with pytest.raises(UnsafePathError, match="is not a regular file"):
        reopen_stores()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_entry_file_reformatted_by_an_editor_loads_unchanged(reopen_stores, directory, encoding):
    path = directory / ENTRY_FILE
    text = json.dumps(json.loads(path.read_bytes()), indent="\t", sort_keys=True) + "\n"
    path.write_text(text, encoding, newline="\r\n")
    reopen_stores()


@pytest.mark.parametrize(
    ("old_bytes", "new_bytes", "reason"),
    [
        (b'"arrival":1}', b'"arr', "not valid JSON"),
        (b'"t"', b'"\xff"', "not valid Unicode"),
        (b'{"n":1}', b"[" * 10**5, "nested too deeply"),
        (b'{"n":1}', b'{"n":1e999}', "NaN or infinity"),
        (b'"seq":null,', b"", "missing JSON members: seq"),
        (b'"accepted"', b'"done"', "state must be one of"),
        (b'"arrival":1', b'"arrival":0', "arrival must be at least 1"),
        (UUID_A.encode(), b"other", "file name does not match event_id"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damaged_entry_file_fails_open_until_repaired(
    reopen_stores, open_inbox, directory, old_bytes, new_bytes, reason
):
    path = directory / ENTRY_FILE
    valid_data = path.read_bytes()
    path.write_bytes(valid_data.replace(old_bytes, new_bytes))
    inbox = open_inbox()
    with pytest.raises(DamagedStoreError, match=f"{ENTRY_FILE}: .*{reason}.*inboxstore repair"):
        inbox.add(make_entry("b"))
    assert path.read_bytes() == valid_data.replace(old_bytes, new_bytes)
    path.write_bytes(valid_data)
    assert inbox.counts()["accepted"] == 1


def test_stored_envelope_may_exceed_the_nesting_limit_for_new_entries(reopen_stores, open_inbox, directory):
    path, nested_json = directory / ENTRY_FILE, b'{"k":' * 250 + b"1" + b"}" * 250
    path.write_bytes(path.read_bytes().replace(b'{"n":1}', nested_json))
    assert open_inbox().set_state(UUID_A, "closed").envelope == json.loads(nested_json)


def test_damaged_store_error_names_20_files_and_counts_the_remainder(reopen_stores, directory):
    for index in range(23):
        write_private(get_entry_path(directory, str(index)), b"[]")
    with pytest.raises(DamagedStoreError, match="and 3 more") as error_info:
        reopen_stores()
    assert str(error_info.value).count("not a JSON object") == 20


def test_second_owner_is_rejected_before_modifying_any_file(open_any_store, directory):
    with open_any_store():
        (directory / ".tmp-1").touch()
        (directory / ".tmp-jti-1").touch()
        original_snapshot, second_store = snapshot_directory(directory), open_any_store()
        with pytest.raises(StoreLockedError, match=f"process {os.getpid()}"), second_store:
            pass
        assert snapshot_directory(directory) == original_snapshot
    with second_store:
        assert len(list(directory.glob(".tmp-*"))) == 1


def replace_with_copy(directory):
    shutil.copytree(directory.rename(directory.with_name("moved")), directory)


@needs_posix
@pytest.mark.parametrize("remove_directory", [shutil.rmtree, replace_with_copy])
def test_no_write_is_acknowledged_after_directory_is_deleted_or_replaced(
    open_inbox, open_jtis, directory, remove_directory
):
    for write_operation in [
        lambda: inbox.accept(make_entry("b")),
        lambda: inbox.add(make_entry("a")),
        lambda: jtis.claim("k", UNTIL_MS),
        lambda: jtis.claim("j", UNTIL_MS, event_id="a"),
    ]:
        with open_inbox() as inbox, open_jtis() as jtis:
            inbox.add(make_entry("a"))
            jtis.claim("j", UNTIL_MS, event_id="a")
            remove_directory(directory)
            with pytest.raises(StoreFailedError, match=r"is missing|was replaced"):
                write_operation()
        shutil.rmtree(directory.parent)


@needs_posix
@pytest.mark.parametrize("is_just_compacted", [False, True])
def test_no_claim_is_acknowledged_after_jti_log_is_deleted(jtis, directory, is_just_compacted):
    jtis.claim("j", UNTIL_MS, event_id="a")
    jtis.remember("expired", 10**11)
    if is_just_compacted:
        jtis.prune()
    (directory / "jti.jsonl").unlink()
    with pytest.raises(StoreFailedError, match=r"jti\.jsonl .*is missing"):
        jtis.claim("j", UNTIL_MS, event_id="a")


@needs_posix
def test_second_owner_changes_no_permissions(open_any_store, directory):
    with open_any_store():
        for path in directory, *directory.iterdir():
            path.chmod(0o770)
        with pytest.raises(StoreLockedError), open_any_store(fix_permissions=True):
            pass
        assert {path.stat().st_mode & 0o777 for path in (directory, *directory.iterdir())} == {0o770}


def test_newer_format_entry_requires_an_upgrade_and_is_not_quarantined(reopen_stores, directory, capsys):
    path = directory / ENTRY_FILE
    path.write_bytes(path.read_bytes().replace(b'"accepted"', b'"paused","priority":1'))
    with pytest.raises(DamagedStoreError, match=f"{ENTRY_FILE}' has a JSON member .*: upgrade inboxstore$"):
        reopen_stores()
    for command in "check", "repair":
        assert main([command, str(directory)]) == 1
        assert "upgrade inboxstore" in "".join(capsys.readouterr())
    assert path.exists() and not (directory / "damaged").exists()


def rewrite_with_case_variant(directory, event_id):
    """Rewrite `ENTRY_FILE` as the TypeScript store writes it for `event_id`, a case variant of `UUID_A`."""
    data = (directory / ENTRY_FILE).read_bytes().replace(UUID_A.encode(), event_id.encode())
    (directory / ENTRY_FILE).unlink()
    write_private(directory / f"entry-{event_id}.json", data)


def test_uppercase_id_remains_one_entry_in_one_file(reopen_stores, open_inbox, directory):
    rewrite_with_case_variant(directory, UUID_A.upper())
    reopen_stores()
    assert main(["show", str(directory), UUID_A]) == 0
    with open_inbox() as inbox:
        assert inbox.accept(make_entry(UUID_A)).deliveries == 2
    assert len(list(directory.glob("entry-*"))) == 1
    with open_inbox() as inbox:
        assert inbox.set_state(UUID_A, "closed").deliveries == 2
        assert inbox.prune(timedelta(0)) == 1
    assert not list(directory.glob("entry-*"))


def test_two_case_variants_of_one_id_are_damage_and_repair_keeps_one(reopen_stores, directory):
    canonical_data = (directory / ENTRY_FILE).read_bytes()
    rewrite_with_case_variant(directory, UUID_A.upper())
    if (directory / ENTRY_FILE).exists():
        pytest.skip("this file system ignores case")
    write_private(directory / ENTRY_FILE, canonical_data)
    with pytest.raises(DamagedStoreError, match=f"has the same event id as {ENTRY_FILE}"):
        reopen_stores()
    assert main(["repair", str(directory)]) == 0
    reopen_stores()


@pytest.mark.slow
def test_release_1_entry_exceeding_current_limits_can_be_loaded_and_modified(
    reopen_stores, open_inbox, directory
):
    path, long_text = directory / ENTRY_FILE, "x" * 2**26
    path.write_text(
        path.read_text().replace('"t"', f'"{long_text}"').replace('""', f'"{long_text[: 2**17]}"')
    )
    stored_entry = open_inbox().set_state(UUID_A, "closed")
    assert (stored_entry.token.reveal(), len(stored_entry.type)) == (long_text, 2**17)


@needs_posix
@pytest.mark.parametrize("trailing_bytes", [b"", b"}"])
def test_oversized_file_is_reported_and_quarantined_with_bounded_memory(directory, trailing_bytes):
    with InboxStore(directory) as inbox:
        inbox.accept_many([make_entry("oversized"), make_entry("small")])
    oversized_path = get_entry_path(directory, "oversized")
    os.truncate(oversized_path, 2**31)
    with oversized_path.open("ab") as file:
        file.write(trailing_bytes)
    script = """
        import resource, sys, inboxstore, inboxstore._cli.main as cli
        resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30))
        try:
            inboxstore.InboxStore(sys.argv[1]).counts()
        except inboxstore.DamagedStoreError as error:
            print(error)
        assert [cli.main([command, sys.argv[1]]) for command in ("check", "repair", "check")] == [1, 0, 0]
    """
    output = run_python(script, directory)
    assert output.count(f" has {2**31 + len(trailing_bytes):,} bytes") == 3 and "event 'oversized'" in output
    assert (directory / "damaged" / oversized_path.name).stat().st_size >= 2**31
