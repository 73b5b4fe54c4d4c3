//! What every replica knows in memory: each space's pools, and which of its addresses are taken, but not by whom.

use std::cell::OnceCell;
use std::collections::HashMap;

use async_trait::async_trait;
use fairlead_proto::Kind;
use fairlead_proto::internal::Mode;
use fairlead_proto::labels::Labels;
use fairlead_proto::v1::{AddressPool, Allocation};
use fairlead_store::{Change, Index, View};
use futures::TryStreamExt;
use sqlx::PgConnection;

use crate::order::Order;
use crate::origins::{self, Origin};
use crate::pool::{self, Pool, Range};
use crate::selector::Term;
use crate::slot::Place;
use crate::spans::{Family, Span, SpanSet, host_bits};
use crate::{allocation, blocks, metrics, wish};

#[derive(Default)]
pub struct Ledger {
    /// By project, then by name. A space exists while it has a pool or an allocation.
    spaces: HashMap<String, HashMap<String, Space>>,
    /// Stands in for the spaces that do not.
    empty: Space,
    /// Advances with each change, and unlike a revision never goes back.
    clock: u64,
}

#[derive(Default)]
pub struct Space {
    pub name: String,
    pub taken: Taken,
    /// Sorted by name.
    pools: Vec<Pool>,
    /// Made when first needed after a change of the pools.
    order: OnceCell<Order>,
    /// The ledger's clock at the last change.
    changed: u64,
}

#[derive(Default)]
pub struct Taken {
    families: [SpanSet; 2],
    /// While this stays the same, a pool that was full is full.
    pub releases: u64,
}

impl Taken {
    pub fn of(&self, family: Family) -> &SpanSet {
        &self.families[family as usize]
    }
}

/// What became of an allocation.
#[derive(Clone, Copy, PartialEq)]
pub enum Event {
    Made,
    Released,
    /// Its making was undone.
    Unmade,
    /// Its release was undone.
    Kept,
}

impl Space {
    pub fn pools(&self) -> &[Pool] {
        &self.pools
    }

    fn position(&self, name: &str) -> Result<usize, usize> {
        self.pools.binary_search_by(|pool| pool.name.as_str().cmp(name))
    }

    pub fn pool(&self, name: &str) -> Option<&Pool> {
        Some(&self.pools[self.position(name).ok()?])
    }

    /// The pools that select these labels, best first, each with the term that does.
    pub fn matching<'a>(&'a self, labels: &'a Labels) -> impl Iterator<Item = (&'a Pool, &'a Term)> {
        let offered = if pool::is_reserved(&self.name) { &[] } else { self.pools() };
        self.order.get_or_init(|| Order::of(offered)).matching(offered, labels)
    }

    fn put_pool(&mut self, resource: &AddressPool) {
        let mut pool = match Pool::read(resource.name(), &mut resource.spec.clone()) {
            Ok(pool) => Pool { deleting: resource.is_deleting(), ..pool },
            Err(error) => return tracing::error!(pool = resource.name(), %error, "cannot read a stored pool"),
        };
        self.order.take();
        match self.position(&pool.name) {
            Err(position) => self.pools.insert(position, pool),
            Ok(position) => {
                let old = &mut self.pools[position];
                pool.allocations = old.allocations;
                for range in &mut pool.ranges {
                    if let Some(old) = old.ranges.iter_mut().find(|old| old.family() == range.family()) {
                        (range.origin, range.cursors) = (old.origin, std::mem::take(&mut old.cursors));
                    }
                }
                *old = pool;
            }
        }
    }

    fn remove_pool(&mut self, name: &str) {
        if let Ok(position) = self.position(name) {
            self.order.take();
            self.pools.remove(position);
        }
    }

    fn note(&mut self, allocation: &Allocation, event: Event) {
        let holds = matches!(event, Event::Made | Event::Kept);
        let mut pool = self.position(&allocation.status.pool).ok().map(|position| &mut self.pools[position]);
        for cidr in wish::held(&allocation.status) {
            let (family, span) = (Family::of(cidr), Span::of(cidr));
            let taken = &mut self.taken.families[family as usize];
            if holds {
                taken.insert(span)
            } else {
                taken.remove(span)
            }
            // Cursors follow the log, so that all replicas agree on them. An undone choice is the next again.
            let cursor = match event {
                Event::Made if allocation.spec.cidrs.is_empty() => span.last.wrapping_add(1),
                Event::Unmade if allocation.spec.cidrs.is_empty() => span.first,
                _ => continue,
            };
            for range in pool.iter_mut().flat_map(|pool| &mut pool.ranges).filter(|range| range.family() == family) {
                range.cursors.insert(host_bits(cidr), cursor);
            }
        }
        self.taken.releases += u64::from(!holds);
        if let Some(pool) = pool {
            pool.allocations = pool.allocations.saturating_add_signed(if holds { 1 } else { -1 });
        }
    }

    fn is_empty(&self) -> bool {
        self.pools.is_empty() && self.taken.families.iter().all(|taken| *taken == SpanSet::default())
    }
}

impl Ledger {
    pub fn space(&mut self, place: Place<'_>) -> &Space {
        self.spaces.get(place.project).and_then(|spaces| spaces.get(place.space)).unwrap_or_else(|| {
            place.space.clone_into(&mut self.empty.name);
            &self.empty
        })
    }

    pub fn allocations_from(&mut self, pool: &AddressPool) -> u32 {
        self.space(pool::place(pool)).pool(pool.name()).map_or(0, |pool| pool.allocations)
    }

    pub fn clock(&self) -> u64 {
        self.clock
    }

    /// The spaces that changed after the clock read `since`, each with its project.
    pub fn changed(&self, since: u64) -> impl Iterator<Item = (&str, &Space)> {
        let all = self.spaces.iter().flat_map(|(project, spaces)| spaces.values().map(|it| (project.as_str(), it)));
        all.filter(move |(_, space)| space.changed > since)
    }

    fn edit(&mut self, place: Place<'_>, edit: impl FnOnce(&mut Space)) {
        let spaces = self.spaces.entry(place.project.to_owned()).or_default();
        let new = |name: &String| Space { name: name.clone(), ..Space::default() };
        let space = spaces.entry(place.space.to_owned()).or_insert_with_key(new);
        self.clock += 1;
        space.changed = self.clock;
        edit(space);
        if space.is_empty() {
            spaces.remove(place.space);
        }
    }

    pub fn note_pool(&mut self, old: Option<&AddressPool>, new: Option<&AddressPool>) {
        match (old, new) {
            (Some(old), Some(new)) if old.spec == new.spec && old.is_deleting() == new.is_deleting() => {}
            (_, Some(new)) => self.edit(pool::place(new), |space| space.put_pool(new)),
            (Some(old), None) => self.edit(pool::place(old), |space| space.remove_pool(old.name())),
            (None, None) => {}
        }
    }

    pub fn note(&mut self, allocation: &Allocation, event: Event) {
        self.edit(allocation::place(allocation), |space| space.note(allocation, event));
    }

    /// Every range, with its project, its pool's name, and the address after its highest block.
    fn ranges(&mut self) -> impl Iterator<Item = (&str, &str, &mut Range, u128)> {
        let spaces = self.spaces.iter_mut().flat_map(|(project, all)| all.values_mut().map(move |it| (project, it)));
        spaces.flat_map(|(project, Space { pools, taken, .. })| {
            let ranges =
                pools.iter_mut().flat_map(|Pool { name, ranges, .. }| ranges.iter_mut().map(|it| (&*name, it)));
            ranges.map(|(pool, range)| {
                let whole = Span::of(range.cidr);
                let next = taken.of(range.family()).highest(whole).map_or(whole.first, |it| it.saturating_add(1));
                (project.as_str(), pool.as_str(), range, next)
            })
        })
    }

    /// Cursors are not stored. Going on after the highest block keeps freed ones resting.
    fn start_from(&mut self, origins: &[Origin]) {
        let origins: HashMap<_, _> =
            origins.iter().map(|(project, pool, at)| ((&**project, &**pool, Family::of(*at) as u8), *at)).collect();
        for (project, pool, range, next) in self.ranges() {
            let stored = origins.get(&(project, pool, range.family() as u8)).filter(|it| range.cidr.contains(*it));
            range.origin = stored.map_or(next, |origin| next.max(Span::of(*origin).first));
        }
    }

    /// The blocks that were handed out after a backup lie just past the highest that it knows.
    /// So after a restore each range goes on halfway to its end, and comes to those last.
    fn skip_ahead(&mut self) {
        for (_, _, range, next) in self.ranges() {
            range.origin = next.max(range.origin).midpoint(Span::of(range.cidr).last).max(next);
            range.cursors.clear();
        }
    }

    fn origins(&mut self) -> Vec<Origin> {
        let origin = |(project, pool, range, _): (&str, &str, &mut Range, _)| {
            let address = range.origin.min(Span::of(range.cidr).last);
            (project.to_owned(), pool.to_owned(), range.family().block(address, 0))
        };
        self.ranges().map(origin).collect()
    }

    /// An allocation's blocks never change, so only its coming and going count.
    fn follow(&mut self, change: &Change, [came, went]: [Event; 2]) {
        match (change.before(), change.after()) {
            (None, Some(allocation)) => self.note(allocation, came),
            (Some(allocation), None) => self.note(allocation, went),
            _ => {}
        }
    }
}

#[async_trait]
impl Index for Ledger {
    async fn load(&mut self, database: &mut PgConnection, view: &View) -> sqlx::Result<()> {
        self.spaces.clear();
        view.list::<AddressPool>("").for_each(|pool| self.note_pool(None, Some(pool)));
        let mut groups = blocks::by_pool(database);
        while let Some(blocks::Group { project, space, pool, cidrs }) = groups.try_next().await? {
            self.edit(Place { project: &project, space: &space }, |space| {
                if let Some(position) = pool.and_then(|pool| space.position(&pool).ok()) {
                    space.pools[position].allocations += cidrs.len() as u32;
                }
                cidrs.into_iter().for_each(|it| space.taken.families[Family::of(it) as usize].insert(Span::of(it)));
            });
        }
        drop(groups);
        self.start_from(&origins::read(database).await?);
        Ok(())
    }

    fn observe(&mut self, change: &Change) {
        self.note_pool(change.before(), change.after());
        self.follow(change, [Event::Made, Event::Released]);
        if ends_a_restore(change) {
            self.skip_ahead();
        }
    }

    fn undo(&mut self, change: &Change) {
        self.note_pool(change.after(), change.before());
        self.follow(change, [Event::Unmade, Event::Kept]);
    }

    async fn write(&mut self, database: &mut PgConnection, changes: &[Change]) -> sqlx::Result<()> {
        if changes.iter().any(ends_a_restore) {
            origins::replace(database, self.origins()).await?;
        }
        blocks::write(database, changes).await.inspect(|()| metrics::count(changes))
    }
}

fn ends_a_restore(change: &Change) -> bool {
    let restored = |mode: &Mode| !mode.spec.restored.is_empty();
    change.before().is_some_and(restored) && change.after().is_some_and(|mode| !restored(mode))
}
