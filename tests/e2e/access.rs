//! End-to-end tests: access.
