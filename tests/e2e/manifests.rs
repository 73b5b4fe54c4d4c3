//! End-to-end tests: manifests.
