#!/usr/bin/env python3
"""The long form of the generated tests of DDL: many seeds on each server, and some loads that last 30 seconds.

    migrations.py [--seeds 0:200] [--processes 4] [pytest's arguments, such as -k mariadb]

It needs a release build. The folder of a seed that fails keeps the application's statements and the job's log.
"""

import argparse
import os
import subprocess
import sys

from harness import BINARY, HERE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", default="0:200", metavar="FIRST:END")
    parser.add_argument("--processes", default="4")
    arguments, more = parser.parse_known_args()
    settings = {
        "LAKERACE_BINARY": BINARY,
        "LAKERACE_MIGRATION_SEEDS": arguments.seeds,
        "LAKERACE_SLOW_LOAD_SECONDS": "30",
    }
    names = ["migrations", "ddl", "shards", "partitions"]
    tests = [str(HERE.parent / f"tests/interop/test_{name}.py") for name in names]
    command = [sys.executable, "-m", "pytest", "-q", "--long", "--tb=short", "-n", arguments.processes, *tests, *more]
    sys.exit(subprocess.call(command, env=os.environ | settings))


if __name__ == "__main__":
    main()
