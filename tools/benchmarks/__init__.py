"""Benchmarks. They need a patched torch; see docs/benchmarks.md."""
