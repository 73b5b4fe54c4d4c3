//! Pools and allocations in few words, and SQL on a stack's database.

use fairlead_proto::Result;
use fairlead_proto::v1::{
    AddressPool, AddressPoolSpec, Allocation, AllocationSpec, ApplyBatchRequest, PoolRange, allocation_service,
};
use fairlead_rpc::Client;
use tokio::process::Command;

use crate::{Ran, Stack, run};

/// `ranges` has a CIDR and a block's host bits for each family.
pub fn pool(name: &str, ranges: &[(&str, u32)]) -> AddressPool {
    let range = |ipv6| {
        let found = ranges.iter().find(|(cidr, _)| cidr.contains(':') == ipv6);
        found.map(|(cidr, host_bits)| PoolRange { cidr: (*cidr).to_owned(), host_bits: *host_bits })
    };
    AddressPool::new(name, AddressPoolSpec { ipv4: range(false), ipv6: range(true), ..AddressPoolSpec::default() })
}

/// An empty `pool` leaves the choice to labels.
pub fn from_pool(name: impl Into<String>, pool: &str) -> Allocation {
    Allocation::new(name, AllocationSpec { pool: pool.to_owned(), ..AllocationSpec::default() })
}

pub fn import(name: impl Into<String>, cidrs: &[&str]) -> Allocation {
    let cidrs = cidrs.iter().map(|cidr| (*cidr).to_owned()).collect();
    Allocation::new(name, AllocationSpec { cidrs, ..AllocationSpec::default() })
}

pub async fn batch(client: &Client, resources: impl IntoIterator<Item = Allocation>) -> Result<Vec<Allocation>> {
    let request = ApplyBatchRequest { resources: resources.into_iter().collect(), validate_only: false };
    Ok(client.call(allocation_service::APPLY_BATCH, &request).await?.resources)
}

impl Stack {
    /// Runs statements with psql, which prints bare values and stops at the first error.
    pub async fn sql(&self, statements: &str) -> Ran {
        run(Command::new("psql").args(["-XAtq", "--set=ON_ERROR_STOP=1", self.database_url()]), statements).await
    }
}
