//! AddressPool: its spec read into ranges and terms, and the rules for applying and deleting one.

use std::cell::Cell;
use std::collections::BTreeMap;

use fairlead_proto::v1::{AddressPool, AddressPoolSpec, DeleteRequest, DeleteResponse, PoolRange, Role};
use fairlead_proto::{Conditions, Error, Kind, READY, Result, SERVICE_OWNER, fields};
use fairlead_rpc::Caller;
use fairlead_store::{Admission, DELETING, Deletion, Rules, Store, Stored, Tx, api};
use ipnet::IpNet;

use crate::ledger::{Ledger, Taken};
use crate::selector::{self, Term};
use crate::slot::Place;
use crate::spans::{Family, Span, SpanSet, host_bits};
use crate::{blocks, census};

const DEFAULT_SPACE: &str = "default";
const MAX_SPACE_BYTES: usize = 253;
const MAX_EXCLUSIONS: usize = 1024;

/// The space that a spec's `space` field stands for.
pub fn space_name(field: &str) -> &str {
    if field.is_empty() { DEFAULT_SPACE } else { field }
}

pub fn place(pool: &AddressPool) -> Place<'_> {
    Place { project: pool.project(), space: space_name(&pool.spec.space) }
}

/// Whether the space is one of Fairlead's own, in which labels choose nothing and users have no say.
pub fn is_reserved(space: &str) -> bool {
    space.starts_with(SERVICE_OWNER)
}

pub fn check_space(space: &str, caller: &Caller) -> Result<()> {
    fields::at_most("spec.space", space.len(), MAX_SPACE_BYTES)?;
    if !space.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.:/".contains(&byte)) {
        return Err(Error::invalid("spec.space", format!("{space:?} has more than letters, digits and -_.:/")));
    }
    if is_reserved(space) && caller.role != Role::Service {
        return Err(Error::forbidden(format!("the space {space:?} is Fairlead's own")).at("spec.space"));
    }
    Ok(())
}

pub struct Pool {
    pub name: String,
    /// IPv4 first.
    pub ranges: Vec<Range>,
    pub terms: Vec<Term>,
    pub deleting: bool,
    /// How many came from this pool.
    pub allocations: u32,
}

impl Pool {
    /// Also rewrites the spec in canonical form.
    pub fn read(name: &str, spec: &mut AddressPoolSpec) -> Result<Self> {
        fields::at_most("spec.exclude", spec.exclude.len(), MAX_EXCLUSIONS)?;
        let exclusions = fields::cidrs("spec.exclude", &mut spec.exclude)?;
        let given = Family::BOTH.into_iter().zip([&mut spec.ipv4, &mut spec.ipv6]);
        let ranges = given.filter_map(|(family, range)| Some(Range::read(family, range.as_mut()?, &exclusions)));
        let ranges = ranges.collect::<Result<Vec<_>>>()?;
        if ranges.is_empty() {
            return Err(Error::invalid("spec", "needs ipv4, ipv6 or both"));
        }
        let terms = selector::read(spec.selector.as_mut())?;
        Ok(Self { name: name.to_owned(), ranges, terms, deleting: false, allocations: 0 })
    }

    /// The range that the whole of `cidr` lies in.
    pub fn range_with(&self, cidr: IpNet) -> Option<&Range> {
        self.ranges.iter().find(|range| range.cidr.contains(&cidr))
    }
}

/// One family of a pool.
pub struct Range {
    pub cidr: IpNet,
    pub host_bits: u8,
    pub excluded: SpanSet,
    /// Where the search for a block starts, by its host bits. With one for all sizes, small blocks would
    /// be strewn between large ones.
    pub cursors: BTreeMap<u8, u128>,
    /// The cursor of a size that has none yet.
    pub origin: u128,
    /// The host bits that a search found no room for, and the space's count of releases then.
    full: Cell<Option<(u8, u64)>>,
}

/// Counts of blocks.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Usage {
    pub used: u128,
    pub total: u128,
}

impl Range {
    fn read(family: Family, given: &mut PoolRange, exclusions: &[IpNet]) -> Result<Self> {
        let field = |name| format!("spec.{}.{name}", family.field());
        let cidr = fields::cidr(field("cidr"), &given.cidr)?;
        if Family::of(cidr) != family {
            return Err(Error::invalid(field("cidr"), format!("{cidr} is not {family}")));
        }
        if host_bits(cidr) == 128 {
            return Err(Error::invalid(field("cidr"), "a pool cannot be all of IPv6"));
        }
        given.cidr = cidr.to_string();
        let host_bits = fields::within(field("hostBits"), given.host_bits, 0..=host_bits(cidr).into())? as u8;
        let excluded = exclusions.iter().filter(|it| Family::of(**it) == family).map(|it| Span::of(*it));
        let excluded = SpanSet::new(excluded.collect());
        Ok(Self { cidr, host_bits, excluded, cursors: BTreeMap::new(), origin: 0, full: Cell::new(None) })
    }

    pub fn family(&self) -> Family {
        Family::of(self.cidr)
    }

    fn free<'a>(&'a self, span: Span, taken: &'a Taken) -> impl Iterator<Item = Span> {
        self.excluded.gaps(span).flat_map(|allowed| taken.of(self.family()).gaps(allowed))
    }

    /// The first free block from the cursor on, wrapping round at the end.
    pub fn next_free(&self, host_bits: u8, taken: &Taken) -> Option<IpNet> {
        if self.full.get().is_some_and(|(least, releases)| host_bits >= least && releases == taken.releases) {
            return None;
        }
        let whole = Span::of(self.cidr);
        let cursor = self.cursors.get(&host_bits).unwrap_or(&self.origin);
        let search = |span| self.free(span, taken).find_map(|free| free.first_block(host_bits));
        let found = search(Span { first: whole.first.max(*cursor), ..whole }).or_else(|| search(whole));
        if found.is_none() {
            self.full.set(Some((host_bits, taken.releases)));
        }
        found.map(|first| self.family().block(first, host_bits))
    }

    /// Of `part`, which is the range or an aligned part of it.
    pub fn usage(&self, part: IpNet, taken: &Taken) -> Usage {
        let blocks = |span: Span| span.blocks(self.host_bits);
        let total = self.excluded.gaps(Span::of(part)).map(blocks).sum();
        Usage { total, used: total - self.free(Span::of(part), taken).map(blocks).sum::<u128>() }
    }
}

pub struct Pools;

impl Stored for Pools {
    type Kind = AddressPool;
}

impl Rules for Pools {
    fn admit(tx: &mut Tx<'_>, admission: &mut Admission<'_, AddressPool>, new: &mut AddressPool) -> Result<()> {
        check_space(&new.spec.space, admission.caller)?;
        if new.metadata.owner.starts_with(SERVICE_OWNER) && !is_reserved(&new.spec.space) {
            return Err(Error::invalid("spec.space", format!("must start with {SERVICE_OWNER:?}, as the owner does")));
        }
        let mut pool = Pool::read(&new.metadata.name, &mut new.spec)?;
        if let Some(old) = admission.old {
            fields::immutable("spec.space", place(old).space, place(new).space)?;
        }

        let ledger = tx.index::<Ledger>();
        let space = ledger.space(place(new));
        pool.allocations = space.pool(&pool.name).map_or(0, |old| old.allocations);
        census::count(&pool, &space.taken, &mut new.status);
        admission.make_ready(new);
        Ok(())
    }

    fn delete(tx: &mut Tx<'_>, pool: &AddressPool) -> Result<Deletion> {
        if tx.index::<Ledger>().allocations_from(pool) == 0 {
            return Ok(Deletion::Immediate);
        }
        // No reconciler follows: the release of the last allocation removes the pool.
        let (generation, why) = (pool.metadata.generation, "it hands out nothing, and goes with its last allocation");
        tx.update(pool.project(), pool.name(), |pool: &mut AddressPool| {
            pool.status.set_condition(DELETING, generation, false, "InUse", why);
            pool.status.set_condition(READY, generation, false, DELETING, why);
        });
        Ok(Deletion::Reconciled)
    }
}

/// The store's Delete, with the users that it does not hold in memory.
pub async fn delete(store: Store, caller: Caller, request: DeleteRequest) -> Result<DeleteResponse> {
    let (project, name) = (caller.project.clone(), request.name.clone());
    let mut reply = api::delete::<Pools>(store.clone(), caller, request).await?;
    if !reply.gone {
        let users = blocks::some_from_pool(store.pool(), &project, &name).await.map_err(Error::unavailable)?;
        reply.users = users.iter().map(|name| format!("Allocation/{name}")).collect();
    }
    Ok(reply)
}
