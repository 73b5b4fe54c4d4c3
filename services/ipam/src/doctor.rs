//! Checks that Allocations, their pools and the `blocks` table tell the same story.

use fairlead_proto::v1::{Allocation, DiagnoseRequest, DiagnoseResponse, Finding};
use fairlead_proto::{Error, Result};
use fairlead_rpc::Caller;
use fairlead_store::Store;
use futures::TryStreamExt;
use ipnet::IpNet;
use prost::Message;

use crate::allocation::place;
use crate::wish::held;

const MAX_FINDINGS: usize = 100;

/// One statement, and so one snapshot: each allocation's key and body, its rows' slots, and whether their pool exists.
const BOTH_SIDES: &str = "
    SELECT key, body, coalesce(slots, '{}'),
           pool IS NULL OR (SELECT true FROM resources WHERE key = pool) IS NOT NULL
    FROM (SELECT key, body FROM resources WHERE key > 'Allocation/' AND key < 'Allocation0') AS allocations
    FULL JOIN (SELECT 'Allocation/' || project || '/' || allocation AS key, array_agg(slot) AS slots,
                      max('AddressPool/' || project || '/' || pool) AS pool
               FROM blocks WHERE allocation IS NOT NULL GROUP BY 1) AS rows USING (key)";

pub async fn diagnose(store: Store, _: Caller, _: DiagnoseRequest) -> Result<DiagnoseResponse> {
    let mut findings = Vec::new();
    let mut rows = sqlx::query_as::<_, (String, Option<Vec<u8>>, Vec<IpNet>, bool)>(BOTH_SIDES).fetch(store.pool());
    while findings.len() < MAX_FINDINGS
        && let Some((subject, body, slots, pool_exists)) = rows.try_next().await.map_err(Error::unavailable)?
    {
        let allocation = body.map(|body| Allocation::decode(body.as_slice())).transpose().map_err(Error::internal)?;
        if let Some((problem, remedy)) = check(allocation.as_ref(), &slots, pool_exists) {
            findings.push(Finding { subject, problem, remedy: remedy.to_owned() });
        }
    }
    Ok(store.diagnosis(findings))
}

fn check(allocation: Option<&Allocation>, slots: &[IpNet], pool_exists: bool) -> Option<(String, &'static str)> {
    let Some(allocation) = allocation else {
        let problem = "it does not exist, but the table ipam.blocks has rows for it".to_owned();
        return Some((problem, "delete those rows, then restart ipam"));
    };
    let again = "delete the allocation, restart ipam, and import its CIDRs again";
    let expected: Vec<_> = held(&allocation.status).map(|cidr| place(allocation).slot(cidr)).collect();
    if expected.len() != slots.len() || !expected.iter().all(|slot| slots.contains(slot)) {
        let cidrs = allocation.status.cidrs.join(" and ");
        return Some((format!("the table ipam.blocks does not guard exactly {cidrs}"), again));
    }
    (!pool_exists).then(|| (format!("its pool {:?} does not exist", allocation.status.pool), again))
}
