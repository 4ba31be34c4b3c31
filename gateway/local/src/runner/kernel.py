"""Runs code for interpreter.rs: one JSON request a line in, one JSON event a line out."""

from __future__ import annotations

import ast
import asyncio
import base64
import codecs
import inspect
import json
import linecache
import os
import re
import select
import signal
import subprocess
import sys
import threading
import traceback
import types

# The code gets descriptors 0 to 2 for itself, so that its subprocesses' output is caught too.
requests = os.fdopen(os.dup(0))
events = os.fdopen(os.dup(1), "w")
os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
lock = threading.RLock()
streams: dict[int, tuple[str, codecs.IncrementalDecoder]] = {}


def main() -> None:
    for target, name in ((1, "stdout"), (2, "stderr")):
        reader, writer = os.pipe()
        os.dup2(writer, target)
        streams[reader] = (name, codecs.getincrementaldecoder("utf-8")("replace"))
    threading.Thread(target=relay_for_ever, daemon=True).start()
    # Unbuffered, one print would arrive in several pieces.
    sys.stdout, sys.stderr = (open(target, "w", buffering=1, closefd=False) for target in (1, 2))
    # As in a notebook, the code can import from its working directory.
    sys.path[0] = ""
    module = types.ModuleType("__main__")
    kernel, sys.modules["__main__"] = sys.modules["__main__"], module
    sys.modules["_kernel"] = kernel
    for count, line in enumerate(requests, 1):
        request = json.loads(line)
        serve(request["code"], request["env"], count, vars(module))


def serve(code: str, env: dict[str, str], count: int, scope: dict[str, object]) -> None:
    before = {name: os.environ.get(name) for name in env}
    outcome: dict[str, object] = {}
    try:
        try:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            emit(type="started", count=count)
            os.environ.update(env)
            value = evaluate(code, f"<cell {count}>", scope)
            if value is not None:
                outcome = {"type": "result", "formats": formats(value)}
        finally:
            signal.signal(signal.SIGINT, signal.SIG_IGN)
    except BaseException as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals is globals():
            frames = frames.tb_next
        trace = "".join(traceback.format_exception(type(error), error, frames))
        outcome = {"type": "error", "name": type(error).__name__, "value": str(error), "traceback": trace}
    for name, earlier in before.items():
        if earlier is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = earlier
    sys.stdout.flush()
    sys.stderr.flush()
    with lock:
        relay()
        if outcome:
            emit(**outcome)
        emit(type="done")


def evaluate(code: str, name: str, scope: dict[str, object]) -> object:
    """Runs the statements, and gives the value of the last if it is an expression."""
    linecache.cache[name] = (len(code), None, code.splitlines(True), name)
    tree = parse(code, name)
    last = tree.body[-1] if tree.body else None
    if not isinstance(last, ast.Expr):
        return run(compile(tree, name, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, True), scope)
    tree.body.pop()
    run(compile(tree, name, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, True), scope)
    return run(compile(ast.Expression(last.value), name, "eval", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, True), scope)


def parse(code: str, name: str) -> ast.Module:
    """Takes a notebook's `%%bash`, `!command` and `%pip` too. Only a line that is no Python is one, so strings stay."""
    if cell := re.match(r"\s*%%(bash|sh)[ \t]*\n(.*)", code, re.DOTALL):
        code = f"__import__('_kernel').shell({cell[2]!r})"
    lines = code.split("\n")
    while True:
        try:
            return ast.parse("\n".join(lines), name)
        except SyntaxError as error:
            at = min(error.lineno or 1, len(lines)) - 1
            if not (line := re.match(r"(\s*)(?:!|%(?=pip ))(.*)", lines[at])):
                raise
            lines[at] = f"{line[1]}__import__('_kernel').shell({line[2]!r})"


def shell(line: str) -> None:
    sys.stdout.flush()
    subprocess.run(["bash", "-c", line])


def run(code: types.CodeType, scope: dict[str, object]) -> object:
    value = eval(code, scope)
    return asyncio.run(value) if code.co_flags & inspect.CO_COROUTINE else value


def formats(value: object) -> dict[str, str]:
    found = {"text": repr(value)}
    for name in ("html", "markdown", "svg", "latex", "png", "jpeg"):
        method = getattr(value, f"_repr_{name}_", None)
        shown = method() if inspect.ismethod(method) else None
        if isinstance(shown, (str, bytes)):
            found[name] = base64.b64encode(shown).decode() if isinstance(shown, bytes) else shown
    return found


def relay_for_ever() -> None:
    while True:
        select.select(list(streams), [], [])
        relay()


def relay() -> None:
    with lock:
        for reader in select.select(list(streams), [], [], 0)[0]:
            name, decoder = streams[reader]
            if text := decoder.decode(os.read(reader, 1 << 20)):
                emit(type=name, text=text)


def emit(**event: object) -> None:
    with lock:
        # A lone surrogate is not valid JSON text.
        events.write(json.dumps(event, ensure_ascii=False).encode(errors="replace").decode() + "\n")
        events.flush()


main()
