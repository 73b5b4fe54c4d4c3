//! What lbm, the agent, the clouds and clients must agree on about balancers.

use std::ops::RangeInclusive;

use crate::Kind;
use crate::v1::{Condition, LoadBalancer};

pub const PROVISIONED: &str = "Provisioned";
pub const SERVING: &str = "Serving";
pub const DEGRADED: &str = "Degraded";

pub const DEFAULT_REPLICAS: u32 = 2;
pub const MAX_WEIGHT: u32 = 256;
/// How many a port may have, on the host cloud and by Neutron's default. Each frontend and SNAT address takes one.
pub const ADDRESS_PAIRS: u32 = 10;
/// The source ports of balanced traffic.
pub const SNAT_PORTS: RangeInclusive<u16> = 4096..=65535;
/// The host cloud relays this address of each balancer machine to the gateway.
pub const PRIVATE_LINK: &str = "127.0.0.1:7443";

/// The first of the conditions on the way to `Ready` that is false.
pub fn unmet_stage(balancer: &LoadBalancer) -> Option<&Condition> {
    [PROVISIONED, SERVING].into_iter().filter_map(|name| balancer.condition(name)).find(|stage| !stage.is_true())
}
