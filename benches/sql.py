#!/usr/bin/env python3
"""Compare generated queries with DuckDB: as stages, in `sql`, and where they can in `columns`, `where` and `--where`.

    sql.py [--queries 5000] [--seed 1] [--folder target/bench]

Each seed has tables of its own, and one job with 50 stages. It prints each difference, and then one JSON line.
"""

import argparse
import json
import os
import shutil
import sys
import time
from pathlib import Path

from harness import BINARY, HERE

os.environ["LAKERACE_BINARY"] = BINARY
# First, as both folders have a module `stages`.
sys.path.insert(0, str(HERE.parent / "tests/interop"))
from sql_comparison import Comparison  # noqa: E402

QUERIES_PER_SEED = 50


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--queries", type=int, default=5000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--folder", type=Path, default=HERE.parent / "target/bench")
    arguments = parser.parse_args()
    home, began, faults = arguments.folder.resolve() / "sql", time.time(), 0
    for seed, done in enumerate(range(0, arguments.queries, QUERIES_PER_SEED), arguments.seed):
        shutil.rmtree(home, ignore_errors=True)
        count = min(QUERIES_PER_SEED, arguments.queries - done)
        for fault in Comparison(home, seed, count).faults():
            print(f"seed {seed}, {fault}", file=sys.stderr)
            faults += 1
        print(f"seed {seed}: {done + count} queries, {faults} differences", file=sys.stderr)
    print(json.dumps({"queries": arguments.queries, "differences": faults, "seconds": round(time.time() - began)}))
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
