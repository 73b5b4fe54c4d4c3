//! One pass of a reconciler over one resource.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering};

use fairlead_proto::{Conditions, Error, Kind, READY, Result, Spec};

use crate::{Key, Store, Tx, View};

type Status<K> = <<K as Kind>::Spec as Spec>::Status;

pub struct Task<K> {
    /// As it was when the pass began. A later edit brings another pass.
    pub resource: Arc<K>,
    pub key: Key,
    store: Store,
    /// The revision of the last status that this pass wrote, which need not wake it again.
    written: AtomicI64,
    advanced: AtomicBool,
}

impl<K: Kind> Task<K> {
    pub(crate) fn new(store: Store, resource: Arc<K>) -> Self {
        Self { key: Key::of(&*resource), resource, store, written: AtomicI64::new(0), advanced: AtomicBool::new(false) }
    }

    pub(crate) fn written(&self) -> i64 {
        self.written.load(Ordering::Relaxed)
    }

    /// Notes a step that no later pass will repeat. If this pass then fails, its backoff starts afresh.
    pub fn advance(&self) {
        self.advanced.store(true, Ordering::Relaxed);
    }

    pub(crate) fn has_advanced(&self) -> bool {
        self.advanced.load(Ordering::Relaxed)
    }

    pub fn project(&self) -> &str {
        self.resource.project()
    }

    /// The present state, with this pass's own writes.
    pub fn view(&self) -> View {
        self.store.view()
    }

    /// As `Store::write`, but refused once another replica holds the resource's lease.
    pub async fn write<T: Send + 'static>(
        &self,
        write: impl FnMut(&mut Tx<'_>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.store.submit(Vec::new(), Some(self.key.clone()), write).await
    }

    /// Edits the stored status. `edit` also gets the generation that this pass works on, for conditions.
    /// If it changes nothing, the database is not touched.
    pub async fn update_status(&self, edit: impl Fn(&mut Status<K>, i64) + Send + 'static) -> Result<()> {
        let seen = self.resource.clone();
        let edited = move |view: &View| {
            let stored =
                view.get::<K>(seen.project(), seen.name()).filter(|it| it.metadata().uid == seen.metadata().uid)?;
            let mut resource = K::clone(&stored);
            edit(&mut resource.parts_mut().status, seen.metadata().generation);
            (resource.parts().status != stored.parts().status).then_some(resource)
        };
        if edited(&self.view()).is_some() {
            let written = self.write(move |tx| Ok(edited(tx.view()).map(|it| tx.put(it).metadata().revision))).await?;
            self.written.fetch_max(written.unwrap_or_default(), Ordering::Relaxed);
        }
        Ok(())
    }

    /// Sets `Ready`: true, or false because of `obstacle`.
    pub async fn report_ready(&self, obstacle: Option<Error>) -> Result<()> {
        self.update_status(move |status, generation| status.report(READY, generation, obstacle.as_ref())).await
    }
}
