//! End-to-end tests: kube.
