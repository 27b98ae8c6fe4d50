# Fewer and larger commits, for a machine that does nothing else.
warehouse: ${LAKERACE_WAREHOUSE:-/var/lib/lakerace}
checkpoint: {interval: 30s}
runtime: {workers: 8, memory: 8GiB}
