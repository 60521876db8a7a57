"""Other libraries' sides of the benchmarks. Each runs in a virtual environment without Sounder."""
