//! One interface to OpenStack and the host cloud, and the bookkeeping that keeps either free of leaks.
//!
//! A service stores [`Claims`], starts [`Clouds`], and in each pass opens a [`ProjectCloud`]. Its reads come from an
//! inventory, and each object that it makes fills a named slot of the resource that is being reconciled.

mod claim;
mod cloud;
mod doctor;
mod entries;
mod host;
mod inventory;
mod measured;
mod object;
mod openstack;
mod project;
mod registry;
mod shelf;
mod slots;
mod sweep;

pub use claim::Claims;
pub use cloud::{Cloud, Listing};
pub use fairlead_proto::HOST;
pub use host::HostCloud;
pub use object::{ObjectExt, noun, object};
pub use openstack::OpenStack;
pub use project::ProjectCloud;
pub use registry::{CloudArgs, Clouds, object_topic};
pub use slots::Held;
