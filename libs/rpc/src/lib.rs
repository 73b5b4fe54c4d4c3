//! How Fairlead's processes serve, dial and report: one router, one client, TLS on both.

mod any_kind;
mod caller;
mod channel;
mod client;
mod codec;
mod gather;
mod mirror;
mod router;
pub mod secrets;
mod server;
pub mod telemetry;
pub mod tls;

pub use caller::Caller;
pub use channel::Channel;
pub use client::{Client, Watched};
pub use mirror::{Mirror, Mirrored};
pub use router::{Replies, Router};
pub use server::{ServeArgs, serve, shutdown_signal};

/// The largest request that any process accepts.
pub const MAX_REQUEST_BYTES: usize = 4 << 20;
