#!/usr/bin/env python3
"""Print the licences and notices of every crate in the binary, each text once with the crates that have it."""

import json
import re
import subprocess
from collections import defaultdict
from pathlib import Path

# Crates that bring C sources have those sources' licences some folders down.
NAMES, DEPTH = re.compile(r"licen[sc]e|copying|notice|copyright", re.I), 3


def cargo(*arguments: str) -> str:
    return subprocess.check_output(["cargo", *arguments, "--locked"], text=True)


def licence_files(folder: Path) -> list[Path]:
    paths = (path for depth in range(1, DEPTH + 1) for path in folder.glob("/".join("*" * depth)))
    return sorted(path for path in paths if path.is_file() and NAMES.match(path.name) and path.suffix != ".rs")


def main() -> None:
    linked = set(re.findall(r"^(\S+) v(\S+)", cargo("tree", "--edges=normal,no-proc-macro", "--prefix=none"), re.M))
    host = subprocess.check_output(["rustc", "--print=host-tuple"], text=True).strip()
    packages = json.loads(cargo("metadata", "--format-version=1", f"--filter-platform={host}"))["packages"]
    crates = defaultdict(list)
    print("lakerace is built with these crates.\n")
    for package in packages:
        if package["source"] and (package["name"], package["version"]) in linked:
            print(f"{package['name']} {package['version']}: {package['license'] or 'see below'}")
            for path in licence_files(Path(package["manifest_path"]).parent):
                crates[path.read_text(errors="replace").strip()].append(package["name"])
    for text, names in crates.items():
        print(f"\n{'=' * 80}\n{', '.join(dict.fromkeys(names))}\n{'=' * 80}\n\n{text}")


if __name__ == "__main__":
    main()
