//! What a service tells the store about its kinds.

use std::any::Any;

use async_trait::async_trait;
use fairlead_proto::{Conditions, Kind, READY, Resource, Result, Spec};
use fairlead_rpc::Caller;
use sqlx::PgConnection;

use crate::{Change, Link, Tx, View};

/// A kind that a service stores.
pub trait Stored: 'static {
    type Kind: Kind;

    /// Whether every replica holds all of them in its [`View`]. Others have no links and no reconciler.
    const CACHED: bool = true;

    fn links(_resource: &Self::Kind) -> Vec<Link> {
        Vec::new()
    }
}

/// A stored kind that clients apply and delete.
pub trait Rules: Stored {
    /// Validates `new`, rewrites its spec in canonical form, and may set its status or write other resources.
    ///
    /// `new` has valid metadata and the stored status. This runs for every Apply, changed or not, and
    /// on the writer, so it must be quick. After an error or a dry run, all that it wrote is undone.
    fn admit(tx: &mut Tx<'_>, admission: &mut Admission<'_, Self::Kind>, new: &mut Self::Kind) -> Result<()>;

    /// More notes for a dry run of the admitted `new`. This runs off the writer, so it may take its time.
    fn preview(_view: &View, _new: &Self::Kind) -> Vec<String> {
        Vec::new()
    }

    /// Runs on a Delete, and may refuse it.
    fn delete(_tx: &mut Tx<'_>, _resource: &Self::Kind) -> Result<Deletion> {
        Ok(Deletion::Reconciled)
    }
}

pub struct Admission<'a, K> {
    pub caller: &'a Caller,
    pub old: Option<&'a K>,
    pub dry_run: bool,
    /// Goes into the reply: what was decided and why.
    pub notes: Vec<String>,
}

impl<S: Spec> Admission<'_, Resource<S>> {
    /// For a kind that is in force as soon as it is stored.
    pub fn make_ready(&self, new: &mut Resource<S>) {
        let generation = self.old.map_or(1, |old| old.metadata.generation + i64::from(old.spec != new.spec));
        new.status.report(READY, generation, None);
    }
}

pub enum Deletion {
    /// There is nothing to clean up.
    Immediate,
    /// It gets a delete time, and goes when nothing uses it and its reconciler has cleaned up.
    Reconciled,
}

/// State that a service derives from its resources: in memory for its writes to consult, and in rows of its own.
#[async_trait]
pub trait Index: Any + Send {
    /// Starts over from the database, in the snapshot that `view` was read from.
    async fn load(&mut self, database: &mut PgConnection, view: &View) -> sqlx::Result<()>;

    /// Sees every change in order: this replica's as it is made, and others' before the next write.
    fn observe(&mut self, change: &Change);

    /// Takes back the latest change that it still has.
    fn undo(&mut self, change: &Change);

    /// Writes the service's own rows for a batch, in the batch's transaction.
    async fn write(&mut self, database: &mut PgConnection, changes: &[Change]) -> sqlx::Result<()>;
}
