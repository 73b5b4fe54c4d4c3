//! End-to-end tests, and the harness that benchmarks share.
