//! End-to-end tests: addresses.
