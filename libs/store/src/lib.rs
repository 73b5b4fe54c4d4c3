//! The resource store, watch and work queue that every service builds on.
//!
//! Postgres is the truth. One writer in each replica runs queued writes as plain functions over an
//! up-to-date [`View`], under a lock that orders all replicas' batches, and commits them together.
//! So every write is serialisable, and a rule that spans resources needs no further care.

pub mod api;
mod controller;
mod database;
mod job;
mod lease;
mod metrics;
mod mode;
mod queue;
mod record;
mod rules;
mod store;
mod task;
mod tx;
mod view;
mod watch;
mod writer;

pub use controller::{Next, Reconciler, Waker};
pub use database::{Migration, StoreArgs};
pub use record::{Change, Key, Link, Record};
pub use rules::{Admission, Deletion, Index, Rules, Stored};
pub use store::{Builder, Commit, Store};
pub use task::Task;
pub use tx::Tx;
pub use view::{DELETING, View};
