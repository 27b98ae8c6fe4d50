"""Generated queries against DuckDB. benches/sql.py is the long form."""

from sql_comparison import Comparison


def test_generated_queries_give_what_duckdb_gives(tmp_path):
    assert list(Comparison(tmp_path, seed=0, count=60).faults()) == []
