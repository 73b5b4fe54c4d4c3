//! Allocation: the rules that give one its blocks in the Apply call itself, and the calls around them.

use std::collections::HashSet;

use fairlead_proto::v1::{AddressPool, Allocation, ApplyBatchRequest, ApplyBatchResponse};
use fairlead_proto::{ApplyRequest, ApplyResponse, Conditions, Error, Kind, READY, Result, fields};
use fairlead_rpc::Caller;
use fairlead_store::{Admission, Deletion, Key, Rules, Store, Stored, Tx};
use ipnet::IpNet;

use crate::ledger::Ledger;
use crate::plan::{self, OVERLAP};
use crate::pool::{check_space, space_name};
use crate::slot::Place;
use crate::spans::overlap;
use crate::wish::{Wish, held};
use crate::{blocks, metrics, pool};

const MAX_BATCH: usize = 1000;

/// Where a stored allocation's blocks are.
pub fn place(allocation: &Allocation) -> Place<'_> {
    Place { project: allocation.project(), space: &allocation.status.space }
}

pub struct Allocations;

impl Stored for Allocations {
    type Kind = Allocation;
    const CACHED: bool = false;
}

impl Rules for Allocations {
    fn admit(tx: &mut Tx<'_>, admission: &mut Admission<'_, Allocation>, new: &mut Allocation) -> Result<()> {
        let wish = Wish::read(&mut new.spec)?;
        check_space(&new.spec.space, admission.caller)?;
        if let Some(old) = admission.old {
            if old.spec != new.spec {
                wish.check_held(&new.spec.space, &old.status)?;
                new.status.report(READY, old.metadata.generation + 1, None);
            }
            return Ok(());
        }

        let name = wanted_space(tx, admission.caller, new)?;
        if wish.cidrs.is_empty() && tx.view().is_restored() {
            let message = "the database was restored and may lack blocks that are in use, so only specific CIDRs \
                           are accepted until `fairlead resume`";
            return Err(Error::blocked("Restored", message));
        }
        let space = tx.index::<Ledger>().space(Place { project: new.project(), space: &name });
        let grant = plan::grant(space, &wish, &new.metadata.labels)?;
        if admission.dry_run {
            admission.notes = plan::explain(space, &wish, &new.metadata.labels, &grant);
        } else {
            metrics::TRIES.add(grant.passed as u64 + 1, &[]);
        }
        new.status.cidrs = grant.cidrs.iter().map(IpNet::to_string).collect();
        new.status.pool = grant.pool.map(|pool| pool.name.clone()).unwrap_or_default();
        new.status.space = name;
        new.status.report(READY, 1, None);
        Ok(())
    }

    fn delete(tx: &mut Tx<'_>, allocation: &Allocation) -> Result<Deletion> {
        tx.remove(&Key::of(allocation));
        if let Some(pool) = tx.get::<AddressPool>(allocation.project(), &allocation.status.pool)
            && pool.is_deleting()
            && tx.index::<Ledger>().allocations_from(&pool) == 0
        {
            tx.remove(&Key::of(&*pool));
        }
        Ok(Deletion::Immediate)
    }
}

fn wanted_space(tx: &Tx<'_>, caller: &Caller, Allocation { spec, .. }: &Allocation) -> Result<String> {
    if spec.pool.is_empty() {
        return Ok(space_name(&spec.space).to_owned());
    }
    let pool = tx.get::<AddressPool>(&caller.project, &spec.pool).ok_or_else(|| plan::missing(&spec.pool))?;
    let space = pool::place(&pool).space;
    check_space(space, caller)
        .map_err(|_| Error::forbidden(format!("pool {:?} is Fairlead's own", spec.pool)).at("spec.pool"))?;
    if !spec.space.is_empty() && spec.space != space {
        return Err(
            Error::blocked("OtherSpace", format!("pool {:?} is in space {space:?}", spec.pool)).at("spec.space")
        );
    }
    Ok(space.to_owned())
}

pub async fn apply(
    store: Store,
    caller: Caller,
    request: ApplyRequest<Allocation>,
) -> Result<ApplyResponse<Allocation>> {
    let mut replies =
        apply_all(&store, caller, vec![request.resource], request.validate_only, |_, error| error).await?;
    Ok(replies.remove(0))
}

pub async fn apply_batch(store: Store, caller: Caller, request: ApplyBatchRequest) -> Result<ApplyBatchResponse> {
    let locate = |index, error: Error| {
        let field = format!("resources[{index}].{}", error.field);
        error.at(field.trim_end_matches('.'))
    };
    fields::at_most("resources", request.resources.len(), MAX_BATCH)?;
    let mut names = HashSet::with_capacity(request.resources.len());
    if let Some(index) = request.resources.iter().position(|resource| !names.insert(resource.name())) {
        return Err(locate(index, Error::invalid("metadata.name", "is in the batch twice")));
    }
    let replies = apply_all(&store, caller, request.resources, request.validate_only, locate).await?;
    Ok(ApplyBatchResponse { resources: replies.into_iter().map(|reply| reply.resource).collect() })
}

/// Why a write applied nothing.
struct Refusal {
    index: usize,
    error: Error,
    /// The space and the CIDRs that were asked for, if an allocation outside the write holds one.
    contested: Option<(String, Vec<IpNet>)>,
}

/// All or nothing. `locate` is given an error, and the index of the resource that it is about.
async fn apply_all(
    store: &Store,
    caller: Caller,
    resources: Vec<Allocation>,
    dry_run: bool,
    locate: fn(usize, Error) -> Error,
) -> Result<Vec<ApplyResponse<Allocation>>> {
    let key = |(index, resource): (usize, &Allocation)| {
        Key::named::<Allocation>(&caller, "metadata.name", resource.name()).map_err(|error| locate(index, error))
    };
    let keys = resources.iter().enumerate().map(key).collect::<Result<_>>()?;
    let project = caller.project.clone();
    let write = move |tx: &mut Tx<'_>| {
        Ok(tx.attempt(|tx| apply_each(tx, &caller, &resources, dry_run), |outcome| outcome.is_ok() && !dry_run))
    };
    let Refusal { index, mut error, contested } = match store.write_keys(keys, write).await? {
        Ok(replies) => return Ok(replies),
        Err(refusal) => *refusal,
    };
    // Memory does not know who holds a block. The holder may be gone by now, and then the refusal stays vague.
    if let Some((space, cidrs)) = contested {
        for cidr in cidrs {
            let holder = blocks::holder(store.pool(), Place { project: &project, space: &space }, cidr).await;
            if let Ok(Some((name, block))) = holder {
                error.message = overlaps(cidr, block, &name);
                break;
            }
        }
    }
    Err(locate(index, error))
}

fn apply_each(
    tx: &mut Tx<'_>,
    caller: &Caller,
    resources: &[Allocation],
    dry_run: bool,
) -> Result<Vec<ApplyResponse<Allocation>>, Box<Refusal>> {
    let mut replies = Vec::with_capacity(resources.len());
    for (index, resource) in resources.iter().enumerate() {
        match tx.apply::<Allocations>(caller, resource.clone(), dry_run) {
            Ok(reply) => replies.push(reply),
            Err(mut error) => {
                let asked = || {
                    Some((wanted_space(tx, caller, resource).ok()?, Wish::read(&mut resource.spec.clone()).ok()?.cidrs))
                };
                let mut contested = (error.reason == OVERLAP).then(asked).flatten();
                if let Some(message) = contested.as_ref().and_then(|(space, cidrs)| held_by(&replies, space, cidrs)) {
                    (error.message, contested) = (message, None);
                }
                return Err(Box::new(Refusal { index, error, contested }));
            }
        }
    }
    Ok(replies)
}

/// Looks for the holder among a batch's earlier allocations, which will never reach the table.
fn held_by(earlier: &[ApplyResponse<Allocation>], space: &str, cidrs: &[IpNet]) -> Option<String> {
    let earlier = earlier.iter().map(|reply| &reply.resource).filter(|it| it.status.space == space);
    earlier.flat_map(|it| held(&it.status).map(|block| (block, it.name()))).find_map(|(block, name)| {
        cidrs.iter().find(|cidr| overlap(**cidr, block)).map(|cidr| overlaps(*cidr, block, name))
    })
}

fn overlaps(cidr: IpNet, block: IpNet, holder: &str) -> String {
    if cidr == block {
        return format!("{cidr} is held by Allocation {holder:?}");
    }
    format!("{cidr} overlaps {block}, which is held by Allocation {holder:?}")
}
