//! Load balancers, and the groups of machines that carry them.
//!
//! A LoadBalancer is only a wish. Its [`frontend`] holds the addresses and picks a [`group`], the
//! group keeps ordinary Machines, and [`agents`] tells each of them what to run.

mod agents;
mod balancer;
mod config;
mod controls;
mod credential;
mod fence;
mod floating;
mod frontend;
mod group;
mod metrics;
mod obstacle;
mod placement;
mod routes;
mod spec;
mod status;
mod topology;

use std::time::Duration;

use fairlead_cloud::HOST;
use fairlead_proto::balancing::{DEGRADED, PROVISIONED, SERVING};
use fairlead_proto::v1::{Finding, Machine, MachineGroup, MachineGroupSpec};
use fairlead_proto::{Kind, Result};
use fairlead_rpc::Router;
use fairlead_store::{Builder, Key};

pub(crate) use self::agents::user_data;
use self::credential::Signer;
use self::fence::Fences;
pub(crate) use self::fence::WRITTEN;
pub(crate) use self::topology::group_of_owner;
use crate::context::Context;

/// The pause of a pass that waits for something which will also wake it.
const LOOK_AGAIN: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub(crate) struct Balancing {
    context: Context,
    fences: Fences,
}

pub(crate) fn kinds(builder: Builder) -> Builder {
    let builder = builder.serves::<balancer::Balancers>().shows::<group::Groups>();
    builder.stores::<frontend::Frontends>().stores::<group::Members>().stores::<controls::Pauses>()
}

impl Balancing {
    pub(crate) fn start(context: &Context, router: &mut Router) -> anyhow::Result<Self> {
        let store = &context.store;
        let balancing = Self { context: context.clone(), fences: Fences::start(&context.firewall, store.waker()) };
        agents::start(store, Signer::of(&context.args.serve.secrets)?, router);
        controls::route(&balancing, router);
        metrics::register(store);
        store.reconcile(balancer::Balancers(balancing.clone()));
        store.reconcile(frontend::Frontends(balancing.clone()));
        store.reconcile(group::Groups(balancing.clone()));
        Ok(balancing)
    }

    /// Gives a group the installation's present defaults. It keeps them until it is rolled.
    fn set_defaults(&self, spec: &mut MachineGroupSpec) {
        let args = &self.context.args;
        let Some(wanted) = &spec.infrastructure else { return };
        let unless_named = |named: &str, default: &Option<String>| default.clone().filter(|_| named.is_empty());
        spec.default_image = unless_named(&wanted.image, &args.default_image).unwrap_or_default();
        spec.default_flavor = unless_named(&wanted.flavor, &args.default_flavor).unwrap_or_default();
        spec.control_network = args.agent_network.clone().filter(|_| wanted.cloud != HOST).unwrap_or_default();
    }

    /// Machines, Firewalls and FirewallRules whose group is unknown.
    pub(crate) async fn findings(&self) -> Result<Vec<Finding>> {
        let fenced = self.fences.children().await?;
        let view = self.context.store.latest_view().await?;
        let machines = view.list::<Machine>("").filter_map(topology::parent);
        let is_orphan = |(child, group): &(Key, String)| view.find::<MachineGroup>(child.project(), group).is_none();
        let mut orphans: Vec<_> = fenced.into_iter().filter(is_orphan).collect();
        if !orphans.is_empty() {
            // It may have gone, with its group, since it was listed.
            let again = self.fences.children().await?;
            orphans.retain(|orphan| again.contains(orphan));
        }
        let finding = |(child, group): (Key, String)| Finding {
            subject: child.to_string(),
            problem: format!("it was made for {} {group:?}, which the database does not know", MachineGroup::KIND),
            remedy: "machines that the database has forgotten may still serve behind it: check before deleting them"
                .to_owned(),
        };
        Ok(orphans.into_iter().chain(machines.filter(is_orphan)).map(finding).collect())
    }
}
