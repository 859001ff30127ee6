"""The packages form the layers that docs/architecture.md lists."""

import ast
import importlib.util
from pathlib import Path

import inboxstore

PACKAGE_DIRECTORY = Path(inboxstore.__file__).parent
LAYERS = [
    "_base",
    "_fs",
    "_layout",
    "_commit",
    "_entries",
    "_storage",
    "_scheduler",
    "_liveness",
    "_spool",
    "_inbox",
    "_jti",
    "_admin",
    "_api",
    "_workers",
    "_cli",
]


def find_imports():
    """Yield (importing module, imported name) for each relative import, without the prefix `inboxstore.`."""
    for path in PACKAGE_DIRECTORY.glob("*/**/*.py"):
        parts = path.relative_to(PACKAGE_DIRECTORY).with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ImportFrom) and node.level:
                relative_name = "." * node.level + (node.module or "")
                module = importlib.util.resolve_name(relative_name, ".".join(["inboxstore", *parts[:-1]]))
                for alias in node.names:
                    if alias.name != "__version__":
                        yield ".".join(parts), f"{module}.{alias.name}".removeprefix("inboxstore.")


def get_layer(name):
    return LAYERS.index(name.partition(".")[0])


def test_each_package_imports_only_from_lower_layers():
    imports = list(find_imports())
    assert ("_api.blocking", "_inbox.engine.InboxEngine") in imports
    assert [(module, name) for module, name in imports if get_layer(name) > get_layer(module)] == []


def test_workers_and_commands_access_the_engine_only_through_their_interfaces():
    modules = {
        module
        for module, name in find_imports()
        if name.endswith(".InboxEngine") and get_layer(module) > get_layer("_inbox")
    }
    # The expected modules construct an `InboxEngine` or its background tasks.
    assert modules == {"_api.blocking", "_api.asynchronous", "_admin.client", "_admin.server"}
