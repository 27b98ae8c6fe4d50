# Fresh data from little memory, for a laptop.
checkpoint: {interval: 1s}
runtime: {workers: 2, memory: 512MiB}
