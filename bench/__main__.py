"""Run jitcore beside its peers.

Exits with 1 if a contender failed or disagreed. A missed goal is shown, but is not an error.
"""

import argparse
import contextlib
import dataclasses
import importlib
import json
import sys
from collections.abc import Sequence

from bench import machine, render, tools
from bench.harness import Skip
from bench.results import Entry, Result, Row

# Each is the module bench/NAME.py, with a `rows()` function: see bench/harness.py.
SUITES = {
    "kernels": "quantize and dequantize, on 4 KB, 4 MB and 256 MB",
    "pool": "the memory pool and fill_zero, from 32 bytes to 256 MB",
    "images": "to_float, from one small image to a batch of full HD frames",
    "transfer": "upload and prefetch, beside seven ways to put a batch on the GPU",
    "models": "the mobile preset and lossless cleaning, on real models",
    "compression": "error budgets, 4-bit weights and quantized activations, on real models",
    "scale": "time and peak memory of the command, on 4.3 GB of weights and on real models",
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Measure the chosen rows, print them, and return the exit code."""
    parser = _parser()
    options = parser.parse_args(arguments)
    tools.run_peers = not options.no_peers
    rows: list[tuple[str, Row]] = [
        (suite, row)
        for suite in ([options.suite] if options.suite else SUITES)
        for row in importlib.import_module(f"bench.{suite}").rows()
    ]
    chosen = [
        (suite, row)
        for suite, row in rows
        if all(text.casefold() in row.name.casefold() for text in options.only)
    ]
    if not chosen:
        names = "".join(f"\n  {row.name}" for _, row in rows)
        parser.error(f"no row's name contains {' and '.join(map(repr, options.only))}; try:{names}")

    # With --json the tables are the progress report, and stdout holds the document alone.
    with contextlib.redirect_stdout(sys.stderr if options.json else sys.stdout):
        facts = machine.describe()
        print(render.machine(facts), flush=True)
        results = []
        for suite, row in chosen:
            results.append(_measure(row))
            print("\n" + render.row(f"{suite}: {row.name}", results[-1]), flush=True)
        print("\n" + render.summary(results))
    if options.json:
        records = [
            {"suite": suite, "name": row.name, **dataclasses.asdict(result)}
            for (suite, row), result in zip(chosen, results, strict=True)
        ]
        print(json.dumps({"machine": facts, "rows": records}, indent=2))
    return int(any(entry.faulty for result in results for entry in result.entries))


def _measure(row: Row) -> Result:
    try:
        return row.measure()
    except Skip as reason:
        return Result([Entry("all contenders", skipped=str(reason))])


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m bench",
        description=__doc__,
        epilog="suites:\n" + "\n".join(f"  {name:13}{text}" for name, text in SUITES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "suite", nargs="?", choices=list(SUITES), metavar="SUITE", help="default: every suite"
    )
    parser.add_argument(
        "--only",
        action="append",
        default=[],
        metavar="TEXT",
        help="run the rows whose name contains TEXT; repeat it to narrow the choice",
    )
    parser.add_argument(
        "--no-peers", action="store_true", help="skip the other ONNX tools, which can take minutes"
    )
    parser.add_argument("--json", action="store_true", help="print JSON, and the tables on stderr")
    return parser


if __name__ == "__main__":
    sys.exit(main())
