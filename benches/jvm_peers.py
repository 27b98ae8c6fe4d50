#!/usr/bin/env python3
"""Load the `orders` workload with a peer on the JVM, and check the result.

    jvm_peers.py {flink-paimon,spark-hudi} WORKLOAD [--heap 2g]

Both get their fastest layout: merge-on-read with one hash bucket in each partition, and so no key index. The
before-image tells them which partition a moved row leaves. Flink streams with 5 s checkpoints, and Spark commits
batches of 500,000. The start of the JVM is not timed. It needs Java 17 and Maven, and prints one JSON line.
"""

import argparse
import json
import os
import re
import sys
import tempfile
import time
from pathlib import Path

import duckdb
import flink
from batch_peers import cut, row_type
from harness import Figures, quoted
from pyspark.sql import SparkSession
from shapes import ORDERS

ROW = row_type(ORDERS)
HUDI = "org.apache.hudi:hudi-spark3.5-bundle_2.12:1.2.0"
HUDI_OPTIONS = {
    "hoodie.table.name": "orders",
    "hoodie.datasource.write.table.type": "MERGE_ON_READ",
    "hoodie.datasource.write.recordkey.field": "order_id",
    "hoodie.table.ordering.fields": "updated_at",
    "hoodie.datasource.write.partitionpath.field": "region",
    "hoodie.index.type": "BUCKET",
    "hoodie.bucket.index.num.buckets": "1",
    "hoodie.metadata.enable": "false",
    "hoodie.embed.timeline.server": "false",
    "hoodie.parquet.compression.codec": "zstd",
    "hoodie.compact.inline": "true",
    "hoodie.compact.inline.max.delta.commits": "5",
    "hoodie.upsert.shuffle.parallelism": str(flink.CORES),
}
# A row that has moved is also a delete in its old partition.
CHANGES = """inline(filter(array(
    named_struct('row', after, 'gone', false),
    named_struct('row', if(after.region <=> before.region, null, before), 'gone', true)),
    change -> change.row IS NOT NULL))"""


def flink_paimon(workload: Path, scratch: Path, heap: str) -> Figures:
    catalog = f"CREATE CATALOG lake WITH ('type' = 'paimon', 'warehouse' = '{scratch}/lake'); USE CATALOG lake;"
    load = f"""{catalog}
        CREATE TEMPORARY TABLE changes ({ROW})
            WITH ('connector' = 'filesystem', 'path' = '{workload}/changes', 'format' = 'debezium-json');
        CREATE TABLE orders ({ROW}, PRIMARY KEY (region, order_id) NOT ENFORCED)
            PARTITIONED BY (region) WITH ('bucket' = '1');
        INSERT INTO orders SELECT * FROM changes"""
    export = f"""{catalog}
        CREATE TEMPORARY TABLE actual ({ROW})
            WITH ('connector' = 'filesystem', 'path' = '{scratch}/actual', 'format' = 'json');
        INSERT INTO actual SELECT * FROM orders"""
    jars = workload.with_name("flink-jars")
    figures = flink.run(load, scratch, jars, heap, flink.STREAMING)
    flink.run(export, scratch, jars, heap, {"execution.runtime-mode": "batch"})
    duckdb.execute(f"CREATE TABLE actual ({ROW}); COPY actual FROM {quoted(scratch / 'actual/*')} (FORMAT json)")
    return figures


def spark_hudi(workload: Path, scratch: Path, heap: str) -> Figures:
    if not (jars := workload.with_name("hudi-jars")).exists():
        flink.maven(jars, [HUDI])
    batches, os.environ["SPARK_LOCAL_IP"] = cut(workload, 500_000), "127.0.0.1"
    settings: dict[str, str | int | float | bool | None] = {
        "spark.driver.extraClassPath": str(next(jars.glob("*hudi-spark*"))),
        "spark.driver.memory": heap,
        "spark.driver.extraJavaOptions": "-XX:+UseParallelGC",
        "spark.log.level": "ERROR",
        "spark.serializer": "org.apache.spark.serializer.KryoSerializer",
        "spark.kryo.registrator": "org.apache.spark.HoodieSparkKryoRegistrar",
        "spark.sql.shuffle.partitions": flink.CORES,
        "spark.ui.enabled": False,
        "spark.ui.showConsoleProgress": False,
    }
    spark = SparkSession.builder.master(f"local[{flink.CORES}]").config(map=settings).getOrCreate()
    start = time.perf_counter()
    for batch in batches:
        events = spark.read.json(str(batch), schema=f"before STRUCT<{ROW}>, after STRUCT<{ROW}>")
        rows = events.selectExpr(CHANGES).selectExpr("row.*", "gone AS _hoodie_is_deleted")
        rows.write.format("hudi").options(**HUDI_OPTIONS).mode("append").save(f"{scratch}/orders")
    seconds = time.perf_counter() - start
    jvm = Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()[0]
    peak_kib = int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{jvm}/status").read_text())[0])
    spark.read.format("hudi").load(f"{scratch}/orders").write.parquet(f"{scratch}/actual")
    duckdb.execute(f"CREATE VIEW actual AS FROM {quoted(scratch / 'actual/*.parquet')}")
    return {"seconds": seconds, "peak_mib": peak_kib / 1024}


def main() -> None:
    peers = {"flink-paimon": flink_paimon, "spark-hudi": spark_hudi}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("peer", choices=peers)
    parser.add_argument("workload", type=lambda path: Path(path).resolve())
    parser.add_argument("--heap", default="2g")
    arguments = parser.parse_args()
    duckdb.execute("SET enable_progress_bar = false; SET autoinstall_known_extensions = false")
    with tempfile.TemporaryDirectory(dir=arguments.workload) as scratch:
        figures = peers[arguments.peer](arguments.workload, Path(scratch), arguments.heap)
        digest = f"SELECT count(*), sum(hash({', '.join(ORDERS.columns)})) FROM "
        right = duckdb.execute(digest + quoted(arguments.workload / "expected.parquet")).fetchall()
        if duckdb.execute(digest + "actual").fetchall() != right:
            sys.exit(f"{arguments.peer} has wrong rows")
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
