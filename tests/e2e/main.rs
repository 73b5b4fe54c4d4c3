//! Every end-to-end test, in one binary. Those that need a lab or Docker are `#[ignore]`d, and run under `make test-labs`.

mod access;
mod addresses;
mod backup;
mod balancers;
mod clouds;
mod deploy;
mod dev;
mod docs;
mod failover;
mod firewalls;
mod host_cloud;
mod kube;
mod manifests;
mod quickstart;
mod soak;
mod store;
