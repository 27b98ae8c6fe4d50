"""Runs a SQL script on Flink 1.20 with Paimon, in one process on loopback."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path

from harness import HERE, Figures, measure

sys.path.append(str(HERE.parent / "tests/interop"))
from engines import maven as maven  # noqa: E402

CORES = len(os.sched_getaffinity(0))
MODULES = ["clients", "connector-files", "json", "table-api-java-bridge", "table-planner-loader", "table-runtime"]
PACKAGES = [f"org.apache.flink:flink-{module}:1.20.3" for module in MODULES]
PACKAGES += ["org.apache.paimon:paimon-flink-1.20:1.3.1", "org.apache.hadoop:hadoop-client-runtime:3.3.6"]
JAVA = ["java", "-XX:+UseParallelGC"]
JAVA += [f"--add-opens=java.base/java.{package}=ALL-UNNAMED" for package in ("util", "nio", "lang")]
SETTINGS: dict[str, object] = {
    "parallelism.default": CORES,
    "rest.bind-address": "127.0.0.1",
    "jobmanager.bind-host": "127.0.0.1",
    "taskmanager.bind-host": "127.0.0.1",
    "restart-strategy.type": "none",
    "pipeline.object-reuse": "true",
}
STREAMING: dict[str, object] = {"execution.checkpointing.interval": "5s", "table.exec.sink.upsert-materialize": "NONE"}


def run(script: str, home: Path, jars: Path, heap: str, settings: Mapping[str, object]) -> Figures:
    """Its seconds are those of the script's INSERT, without the start of the JVM and the planner."""
    if not jars.exists():
        maven(jars, PACKAGES)
    (home / "job.sql").write_text(script)
    checkpoints = {"execution.checkpointing.dir": (home / "checkpoints").as_uri()}
    flags = [f"{key}={value}" for key, value in {**SETTINGS, **checkpoints, **settings}.items()]
    seconds, figures = measure(
        *JAVA, f"-Xmx{heap}", "-cp", f"{jars}/*", HERE / "FlinkSql.java", home / "job.sql", *flags
    )
    return figures | {"seconds": float(seconds)}
