//! End-to-end tests: clouds.
