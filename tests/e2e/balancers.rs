//! End-to-end tests: balancers.
