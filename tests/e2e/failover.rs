//! End-to-end tests: failover.
