//! Load balancers, and the groups of machines that carry them.

use fairlead_proto::Result;
use fairlead_proto::v1::{Finding, Machine, PortStatus};
use fairlead_rpc::Router;
use fairlead_store::{Builder, View};

use crate::context::Context;

pub(crate) fn kinds(builder: Builder) -> Builder {
    builder
}

pub(crate) fn start(_: &Context, _: &mut Router) {}

/// Called just before a machine's server is created. Some replaces the spec's user data.
pub(crate) async fn user_data(_: &Context, _: &Machine, _: &[PortStatus]) -> Result<Option<String>> {
    Ok(None)
}

pub(crate) fn findings(_: &View) -> Vec<Finding> {
    Vec::new()
}
