"""What a Postgres that is 20 ms away costs, with each feature that needs it."""

import asyncio
import contextlib
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

import httpx
from load import CONNECTIONS, execs, report
from stacks import Bench, Stack

ONE_WAY = 0.01
MARK = '@id("m") @mode("mark") @mark("m") permit (principal, action == Action::"deleteFile", resource);'
QUOTA = "quotas.each = { live_sandboxes = 100000 }"
CREATORS = 16


@contextlib.contextmanager
def delaying(port: int) -> Iterator[int]:
    """A port that leads to this one, with a delay each way."""
    loop = asyncio.new_event_loop()

    async def carry(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(OSError):
            while data := await reader.read(1 << 20):
                loop.call_later(ONE_WAY, writer.write, data)
        loop.call_later(ONE_WAY, writer.close)

    async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(carry(reader, far_writer), carry(far_reader, writer))

    server = loop.run_until_complete(asyncio.start_server(serve, "127.0.0.1", 0))
    threading.Thread(target=loop.run_forever, daemon=True).start()
    try:
        yield server.sockets[0].getsockname()[1]
    finally:
        loop.call_soon_threadsafe(server.close)


def creates(agents: list[Stack], seconds: int) -> float:
    """Sandboxes made in a second, with each agent making one after another."""

    def work(agent: Stack) -> float:
        with httpx.Client(headers={"X-API-Key": agent.token}, trust_env=False, verify=False, timeout=60) as client:
            made, began = 0, time.monotonic()
            while (spent := time.monotonic() - began) < seconds:
                client.post(f"{agent.url}/v2/sandboxes", json={"templateID": "base"}).raise_for_status()
                made += 1
            return made / spent

    with ThreadPoolExecutor(len(agents)) as pool:
        return sum(pool.map(work, agents))


def compare(bench: Bench, commands: Path, seconds: int, rounds: int) -> None:
    port = bench.enter_context(delaying(urlsplit(bench.postgres).port or 5432))
    alone, marked = bench.sandgate("alone", 10, 10, via=port), bench.sandgate("marked", 10, 10, via=port, rules=MARK)
    shared = bench.sandgate("shared", CREATORS, 10, via=port)
    limited = bench.sandgate("limited", CREATORS, 10, via=port, settings=QUOTA)
    free, counted = ([bench.another_agent(gateway, n) for n in range(CREATORS)] for gateway in (shared, limited))

    def beside_another() -> float:
        with ThreadPoolExecutor() as pool:
            other = pool.submit(execs, free[1], commands, seconds, 1, 100)
            rate = execs(shared, commands, seconds, CONNECTIONS)["rate"]
            other.result()
        return rate

    cases: dict[str, Callable[[], float]] = {
        "alone": lambda: execs(alone, commands, seconds, CONNECTIONS)["rate"],
        "beside": beside_another,
        "marked": lambda: execs(marked, commands, seconds, CONNECTIONS)["rate"],
        "free": lambda: creates(free, seconds),
        "counted": lambda: creates(counted, seconds),
    }
    runs = [{name: measure() for name, measure in cases.items()} for _ in range(rounds)]
    rates = {name: [run[name] for run in runs] for name in cases}
    print(f"alone: {statistics.median(rates['alone']):.0f} execs/s, {statistics.median(rates['free']):.0f} creates/s")
    report("an agent beside one other, against alone", rates["beside"], rates["alone"], "0.8")
    report("with a mark rule, against none", rates["marked"], rates["alone"], "0.8")
    report("creates with quotas, against none", rates["counted"], rates["free"], "0.7")
