//! End-to-end tests: dev.
