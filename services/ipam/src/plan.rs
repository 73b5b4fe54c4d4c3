//! Chooses an allocation's pool and blocks, and says why. It changes nothing.

use std::collections::HashSet;

use fairlead_proto::labels::Labels;
use fairlead_proto::{Code, Error, Result};
use ipnet::IpNet;

use crate::ledger::{Space, Taken};
use crate::order::Rank;
use crate::pool::Pool;
use crate::spans::{Family, Span, host_bits};
use crate::wish::Wish;

/// The reason of a refusal because an allocation holds what was asked for.
pub const OVERLAP: &str = "Overlap";
/// How many pools an error, and each part of an explanation, speaks of.
const NAMED_POOLS: usize = 8;

pub struct Grant<'a> {
    /// None for an import outside every pool.
    pub pool: Option<&'a Pool>,
    pub cidrs: Vec<IpNet>,
    /// How many pools were asked before the one that had room.
    pub passed: usize,
}

/// Why a pool cannot serve a wish.
#[derive(Clone, Copy)]
enum Obstacle {
    Deleting,
    Lacks(Family),
    TooSmall(IpNet, u8),
    Exhausted(IpNet, u8),
}

impl Obstacle {
    fn error(self, pool: &Pool) -> Error {
        let name = &pool.name;
        let length = |cidr: IpNet, host_bits| cidr.max_prefix_len() - host_bits;
        match self {
            Self::Deleting => Error::blocked("BeingDeleted", format!("pool {name:?} is being deleted")),
            Self::Lacks(family) => Error::blocked("NoPool", format!("pool {name:?} has no {family} range")),
            Self::TooSmall(cidr, bits) => {
                Error::blocked("NoPool", format!("pool {name:?} is too small: {cidr} has no /{}", length(cidr, bits)))
            }
            Self::Exhausted(cidr, bits) => {
                let message = format!("pool {name:?} is exhausted: {cidr} has no free /{}", length(cidr, bits));
                Error::new(Code::ResourceExhausted, "Exhausted", message)
            }
        }
    }
}

pub fn grant<'a>(space: &'a Space, wish: &Wish, labels: &'a Labels) -> Result<Grant<'a>> {
    let Some(name) = &wish.pool else {
        return if wish.cidrs.is_empty() { by_labels(space, wish, labels) } else { import(space, wish, labels) };
    };
    let pool = space.pool(name).ok_or_else(|| missing(name))?;
    let cidrs = match wish.cidrs.as_slice() {
        [] => next_blocks(pool, wish, &space.taken).map_err(|obstacle| obstacle.error(pool))?,
        cidrs => exactly(pool, cidrs, &space.taken)?,
    };
    Ok(Grant { pool: Some(pool), cidrs, passed: 0 })
}

pub fn missing(pool: &str) -> Error {
    Error::blocked("Missing", Error::not_found("AddressPool", pool)).at("spec.pool")
}

/// A block of every family that the wish takes, or none at all.
fn next_blocks(pool: &Pool, wish: &Wish, taken: &Taken) -> Result<Vec<IpNet>, Obstacle> {
    if pool.deleting {
        return Err(Obstacle::Deleting);
    }
    let mut blocks = Vec::new();
    for range in pool.ranges.iter().filter(|range| wish.takes(range.family())) {
        let bits = wish.host_bits[range.family() as usize].unwrap_or(range.host_bits);
        if bits > host_bits(range.cidr) {
            return Err(Obstacle::TooSmall(range.cidr, bits));
        }
        blocks.push(range.next_free(bits, taken).ok_or(Obstacle::Exhausted(range.cidr, bits))?);
    }
    match wish.family {
        Some(family) if blocks.is_empty() => Err(Obstacle::Lacks(family)),
        _ => Ok(blocks),
    }
}

fn by_labels<'a>(space: &'a Space, wish: &Wish, labels: &'a Labels) -> Result<Grant<'a>> {
    let offers = || space.matching(labels).map(|(pool, _)| (pool, next_blocks(pool, wish, &space.taken)));
    if let Some((passed, (pool, Ok(cidrs)))) = offers().enumerate().find(|(_, (_, blocks))| blocks.is_ok()) {
        return Ok(Grant { pool: Some(pool), cidrs, passed });
    }
    let mut seen = HashSet::new();
    let refusals = offers().filter(|(pool, _)| seen.insert(&pool.name));
    let refusals = refusals.filter_map(|(pool, blocks)| Some(blocks.err()?.error(pool)));
    let refusals: Vec<_> = refusals.take(NAMED_POOLS).collect();
    let Some(gravest) = refusals.iter().find(|it| it.code == Code::ResourceExhausted).or(refusals.first()) else {
        let message = match space.pools() {
            [] => format!("space {:?} has no pool", space.name),
            _ => format!("no pool in space {:?} selects the allocation's labels", space.name),
        };
        return Err(Error::blocked("NoPool", message));
    };
    let message = refusals.iter().map(|refusal| refusal.message.as_str()).collect::<Vec<_>>().join("; ");
    Err(Error { message, ..gravest.clone() })
}

fn exactly(pool: &Pool, cidrs: &[IpNet], taken: &Taken) -> Result<Vec<IpNet>> {
    if pool.deleting {
        return Err(Obstacle::Deleting.error(pool));
    }
    for cidr in cidrs {
        let (reason, problem) = match pool.range_with(*cidr) {
            None => ("OutsidePool", "is not inside"),
            Some(range) if range.excluded.overlaps(Span::of(*cidr)) => ("Excluded", "is excluded from"),
            Some(_) => continue,
        };
        return Err(Error::blocked(reason, format!("{cidr} {problem} pool {:?}", pool.name)).at("spec.cidrs"));
    }
    vacant(cidrs, taken)
}

/// An import counts as coming from a pool that contains it, if there is one: by preference, one that selects it.
fn import<'a>(space: &'a Space, wish: &Wish, labels: &'a Labels) -> Result<Grant<'a>> {
    let cidrs = vacant(&wish.cidrs, &space.taken)?;
    let mut pools = space.matching(labels).map(|(pool, _)| pool).chain(space.pools());
    let pool = pools.find(|pool| !pool.deleting && cidrs.iter().all(|cidr| pool.range_with(*cidr).is_some()));
    Ok(Grant { pool, cidrs, passed: 0 })
}

fn vacant(cidrs: &[IpNet], taken: &Taken) -> Result<Vec<IpNet>> {
    match cidrs.iter().find(|cidr| taken.of(Family::of(**cidr)).overlaps(Span::of(**cidr))) {
        Some(cidr) => Err(Error::conflict(OVERLAP, format!("{cidr} overlaps another allocation")).at("spec.cidrs")),
        None => Ok(cidrs.to_vec()),
    }
}

/// For a dry run: which pool wins and why, and what became of the others.
pub fn explain(space: &Space, wish: &Wish, labels: &Labels, grant: &Grant<'_>) -> Vec<String> {
    let blocks = grant.cidrs.iter().map(IpNet::to_string).collect::<Vec<_>>().join(" and ");
    let Some(winner) = grant.pool else { return vec![format!("{blocks} would be imported outside every pool")] };
    let gives = format!("pool {:?} would give {blocks}", winner.name);
    if wish.pool.is_some() {
        return vec![format!("{gives}: the allocation names it")];
    } else if !wish.cidrs.is_empty() {
        return vec![format!("{blocks} would be imported into pool {:?}, which contains it", winner.name)];
    }

    let mut seen = HashSet::new();
    let matching: Vec<_> = space.matching(labels).filter(|(pool, _)| seen.insert(&pool.name)).collect();
    let (before, rest) = matching.split_at(matching.iter().take_while(|(pool, _)| pool.name != winner.name).count());
    let [(_, term), after @ ..] = rest else { return vec![gives] };
    let mut notes = vec![match term.text.as_str() {
        "" => format!("{gives}: it has no selector, and so serves any labels"),
        text => format!("{gives}: the labels match `{text}`"),
    }];
    let passed = before.iter().filter_map(|(pool, _)| Some(next_blocks(pool, wish, &space.taken).err()?.error(pool)));
    notes.extend(passed.take(NAMED_POOLS).map(|refusal| format!("{refusal}, or it would come first")));
    notes.extend(after.iter().take(NAMED_POOLS).map(|(pool, its_term)| {
        format!("pool {:?} comes later: {}", pool.name, Rank::of(pool, its_term).behind(&Rank::of(winner, term)))
    }));
    let others = space.pools().iter().filter(|pool| !seen.contains(&pool.name)).take(NAMED_POOLS);
    notes.extend(others.map(|pool| format!("pool {:?} does not select the labels", pool.name)));
    notes
}
