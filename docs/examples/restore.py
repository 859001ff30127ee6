"""Makes a new inbox from a backup and every readable file of a stopped inbox. See docs/operations.md.

If it is interrupted, delete the new directory and run it again.
"""

import argparse
import hashlib
import json
import os
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from inboxstore import ClockError, InboxStore, JtiStore

COMMAND = [sys.executable, "-m", "inboxstore"]
CARRIED_OVER = "entry-*.json", "incoming/*", "inbox.paused", "jti.jsonl", "jti.json"


def read_json_output(command, directory, *options):
    result = subprocess.run([*COMMAND, command, "--json", *options, "--", directory], capture_output=True)
    if not result.stdout.endswith(b"\n"):
        sys.exit(result.stderr.decode(errors="replace").strip())
    return json.loads(result.stdout)


def find_unreadable_names(old):
    if not ((old / "inbox.lock").exists() or any(old.glob("entry-*.json"))):
        sys.exit(f"no store has used {str(old)!r}: check the path")
    problems = read_json_output("check", old)["problems"]
    for problem in problems:
        if problem["file"] in (".", "incoming"):  # The files in it may not have been checked, or even seen.
            sys.exit(
                f"nothing was copied, since {problem['file']!r} is {problem['kind']}: {problem['reason']}"
            )
    return {problem["file"] for problem in problems if problem["kind"] in ("damaged", "unreadable")}


def hash_id(event_id):
    """An event's file names contain these digits, except for the entry file of a UUID."""
    return hashlib.sha256(event_id.encode("utf-8", "surrogatepass")).hexdigest()[:32]


def parse_id_hash(spooled_name):
    return spooled_name.removesuffix(".json").rpartition("-id")[2]


def parse_id_hashes(names):
    """Return a set that contains the id hash of each entry file or spooled file in `names`."""
    stems = {name.lower().removeprefix("entry-").removesuffix(".json") for name in names}
    return {id_hash for stem in stems for id_hash in (stem[:32], hash_id(stem), parse_id_hash(stem))}


def list_id_hashes(directory):
    return {hash_id(summary["event_id"]) for summary in read_json_output("list", directory)}


def suspend_missing_events(old, restored, unreadable_names):
    """An unfinished event that `old` no longer has was probably finished or erased, and then pruned."""
    old_hashes, damaged_hashes = list_id_hashes(old), parse_id_hashes(unreadable_names)
    unstored_hashes = damaged_hashes - parse_id_hashes(path.name for path in restored.glob("entry-*.json"))
    for path in restored.glob("incoming/*"):
        if parse_id_hash(path.name) in unstored_hashes and f"incoming/{path.name}" not in unreadable_names:
            print(f"the event in {path.name!r} may change its position in its run: its old file is damaged")
    # Opening ingests the backup's own spooled files, which must come before newer events and newer tokens.
    with InboxStore(restored):
        pass
    for path in list(restored.glob("incoming/*")):  # These are unreadable, or held behind one that is.
        if parse_id_hash(path.name) in old_hashes:
            path.unlink()
        elif parse_id_hash(path.name) not in damaged_hashes and not (old / "incoming" / path.name).exists():
            path.rename(f"{path}~")
            print(f"renamed {path.name!r} to end in ~, since the old inbox no longer has its event")
    with InboxStore(restored) as inbox:
        for summary in read_json_output(
            "list", restored, "--state=accepted", "--state=started", "--state=waiting"
        ):
            event_id = summary["event_id"]
            if (
                (id_hash := hash_id(event_id)) in old_hashes
                or id_hash in damaged_hashes
                or not inbox.get(event_id)
            ):
                continue
            inbox.set_state(event_id, "started")  # This clears its failures, so `retry --all` skips it.
            inbox.set_state(event_id, "waiting")
            print(f"set {event_id!r} to waiting, since the old inbox no longer has it: retry or erase it")


def copy_readable_files(old, restored, unreadable_names):
    """Return how many files were copied."""
    (restored / "incoming").mkdir(0o700, exist_ok=True)
    copied_count, restored_hashes = 0, list_id_hashes(restored)
    for path in [path for pattern in CARRIED_OVER for path in old.glob(pattern)]:
        name = path.relative_to(old).as_posix()
        if name in unreadable_names or path.is_symlink() or not path.is_file():
            print(f"skipped {name!r}, which cannot be read: its content is as the backup has it, or lost")
            if "-run" in path.name and parse_id_hash(path.name) not in restored_hashes:
                (restored / name).touch(0o600)  # An empty file keeps holding the later files of its run.
        elif not path.name.startswith(".tmp-"):
            shutil.copy2(path, restored / name)  # The file's time is the entry's age.
            (restored / name).chmod(0o600)
            copied_count += 1
    return copied_count


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backup", type=Path, required=True)
    parser.add_argument("--old", type=Path, required=True, help="the inbox that is replaced")
    parser.add_argument("new", type=Path, help="a directory that does not exist yet")
    arguments = parser.parse_args()
    old, restored = arguments.old, arguments.new

    unreadable_names = find_unreadable_names(old)
    # This refuses a directory that exists, so the old files can never replace those of an inbox in use.
    if subprocess.run([*COMMAND, "backup", "--", arguments.backup, restored]).returncode:
        sys.exit(1)
    backup_batches = list(map(json.loads, (restored / "jti.jsonl").read_bytes().splitlines()[1:]))
    suspend_missing_events(old, restored, unreadable_names)
    copied_count = copy_readable_files(old, restored, unreadable_names)
    # The old log lacks the backup's jtis if it was recreated or repaired.
    with JtiStore(restored) as jtis:
        for jti, until_ms, event_id in (row for batch in backup_batches for row in batch["rows"]):
            with suppress(ClockError):  # The store then refuses this token too.
                jtis.claim(jti, until_ms, event_id=event_id)
    os.sync()
    print(f"files carried over: {copied_count}")


if __name__ == "__main__":
    main()
