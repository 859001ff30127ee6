"""The request channel between a command and the owner process: a few files and a lock.

The client acquires the lock, writes the request file, and holds the lock until the request is completed. The
owner process claims the request by renaming the file, and the client cancels the request by deleting the
file, so only one of these operations can succeed. The owner process then writes the response file and deletes
the claimed file. No file is flushed, because no client is waiting after a crash.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from .._base.errors import InboxError, StoreLockedError, UnsafePathError, get_error_reason
from .._fs.directory import Directory
from .._fs.lock import Lock

COMMAND_CHANNEL = "request"
# A channel serves one request at a time, and `pause` must not wait for other requests.
PAUSE_CHANNEL = "request.pause"
LOCK_NAMES = f"{COMMAND_CHANNEL}.lock", f"{PAUSE_CHANNEL}.lock"


class RequestChannel:
    """The file operations of the client and the server. `channel` is the prefix of the file names."""

    def __init__(self, directory: Directory, channel: str) -> None:
        self.directory = directory
        self.lock_name = f"{channel}.lock"
        self.request_name = f"{channel}.json"
        self.claimed_name = f"{channel}.taken"
        self.response_name = f"{channel}.answer"
        self.progress_name = f"{channel}.progress"

    def write_file(self, name: str, data: bytes) -> None:
        """Write `data` to the file `name` atomically."""
        for _ in self.write_file_in_chunks(name, [data]):
            pass

    def write_file_in_chunks(self, name: str, parts: Iterable[bytes]) -> Iterator[None]:
        """Write `parts` to the file `name` atomically, yielding between chunks."""
        return self.directory.write_in_chunks(name, f"{name}.new", parts)

    def delete_file(self, name: str) -> bool:
        """Delete the file `name`, and return whether it existed."""
        return self.directory.handle.remove(name)

    def delete_claimed_request(self) -> None:
        """Delete the files `progress_name` and `claimed_name`, so that the client stops waiting.

        If deleting `claimed_name` fails, `claim_request` retries the deletion.
        """
        for name in self.progress_name, self.claimed_name:
            with suppress(OSError):
                self.delete_file(name)

    def claim_request(self) -> bool:
        """Rename `request_name` to `claimed_name`. Return True on success, if the client is still waiting."""
        with suppress(OSError):
            # A claimed file remains if the previous owner was killed, or `delete_claimed_request` failed.
            if self.directory.contains(self.claimed_name):
                self.delete_file(self.claimed_name)
            if self.directory.contains(self.request_name):
                try:
                    self.directory.check_file(self.request_name)
                    self.directory.handle.move(self.request_name, self.claimed_name)
                    if self._is_client_waiting():
                        return True
                except UnsafePathError:
                    self.delete_file(self.request_name)
                except OSError:
                    pass  # Either the client cancelled the request, or the next poll retries the claim.
                self.delete_claimed_request()
        return False

    def _is_client_waiting(self) -> bool:
        try:
            Lock(self.directory, self.lock_name).release()
        except StoreLockedError:
            return True
        return False


def encode_error(error: Exception) -> dict[str, Any]:
    """Return the response for a request that failed with `error`."""
    error_class = OSError if isinstance(error, OSError) else type(error)
    return {
        "error": get_error_reason(error),
        "class": error_class.__name__,
        "errno": getattr(error, "errno", None),
    }


def decode_error(response: dict[str, Any]) -> Exception:
    """Return the exception that `encode_error` encoded as `response`."""
    error_classes: dict[object, type[Exception]] = {
        error_class.__name__: error_class for error_class in InboxError.__subclasses__()
    }
    if error_number := response.get("errno"):
        return OSError(error_number, response["error"])
    return (error_classes | {"OSError": OSError}).get(response.get("class"), InboxError)(response["error"])
