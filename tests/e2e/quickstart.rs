//! End-to-end tests: quickstart.
