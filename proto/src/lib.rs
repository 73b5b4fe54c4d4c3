//! The Fairlead API: the compiled protos, and the rules of the resource model that clients and
//! services both need.

pub mod balancing;
pub mod cluster_cidr;
mod conditions;
pub mod descriptors;
mod error;
pub mod fields;
mod kinds;
pub mod labels;
pub mod manifest;
mod method;
mod resource;

use std::sync::LazyLock;

pub use conditions::{Conditions, READY};
pub use error::{Code, Error, Result};
pub use kinds::{AnyResource, KINDS, KindInfo};
pub use method::{Streaming, Unary};
use prost_reflect::DescriptorPool;
pub use prost_types::Timestamp;
pub use resource::{
    ApplyRequest, ApplyResponse, Kind, ListResponse, Paths, Resource, SERVICE_OWNER, Spec, WatchResponse,
};

/// The public API.
#[allow(clippy::all)]
pub mod v1 {
    include!(concat!(env!("OUT_DIR"), "/fairlead.v1.rs"));
    include!(concat!(env!("OUT_DIR"), "/fairlead.v1.kinds.rs"));
}

/// What services store, and say only to each other.
pub use nested::v1 as internal;

/// Generated code reaches the public package as `super::super::v1`.
mod nested {
    #[allow(clippy::all)]
    pub mod v1 {
        include!(concat!(env!("OUT_DIR"), "/fairlead.internal.v1.rs"));
        include!(concat!(env!("OUT_DIR"), "/fairlead.internal.v1.kinds.rs"));
    }
}

/// The built-in cloud's name.
pub const HOST: &str = "host";

/// Every proto file with its comments and options, as an encoded `FileDescriptorSet`.
pub const DESCRIPTOR_SET: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));

pub static DESCRIPTORS: LazyLock<DescriptorPool> =
    LazyLock::new(|| DescriptorPool::decode(DESCRIPTOR_SET).expect("the build script decoded the same bytes"));

/// The time since then, and zero for the future.
pub fn age(time: Option<Timestamp>) -> Option<std::time::Duration> {
    std::time::SystemTime::try_from(time?).ok().map(|time| time.elapsed().unwrap_or_default())
}

pub fn now() -> Timestamp {
    std::time::SystemTime::now().into()
}
