//! The harness that end-to-end tests and benchmarks share. It runs the binaries that lie beside the
//! running one, builds nothing, and panics where a test could only give up.

mod access;
pub mod addresses;
mod finally;
pub mod host_cloud;
pub mod kube;
mod machine;
mod manifests;
pub mod openstack;
mod processes;
pub mod quickstart;
mod run;
mod stack;
pub mod traffic;
pub mod usage;
mod wait;

pub use access::{Answer, samples};
pub use finally::Finally;
pub use machine::HostMachine;
pub use manifests::manifest;
pub use run::{Ran, binary, repository, run};
pub use stack::{Ports, Stack, StackBuilder};
pub use wait::{PATIENCE, eventually, eventually_within};
