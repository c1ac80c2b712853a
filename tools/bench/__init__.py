"""The benchmarks behind `./run bench` and `./run gpu-check`."""
