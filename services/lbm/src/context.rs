//! What all of lbm's reconcilers share.

use std::sync::Arc;

use fairlead_cloud::Clouds;
use fairlead_proto::Kind;
use fairlead_proto::internal::ObjectType::{self, FloatingIp, Network, Port, Server, ServerGroup, Trunk};
use fairlead_proto::v1::Firewall;
use fairlead_rpc::{Client, Mirror};
use fairlead_store::Store;

use crate::{Args, firewalls};

/// The owner of what networks and machines keep in other services.
pub(crate) const OWNER: &str = "fairlead:lbm";

/// What lbm makes, in the order in which it can be deleted.
const OBJECTS: &[ObjectType] = &[Server, FloatingIp, Trunk, Port, ServerGroup, Network];

#[derive(Clone)]
pub(crate) struct Context {
    pub(crate) args: Arc<Args>,
    pub(crate) store: Store,
    pub(crate) clouds: Clouds,
    pub(crate) ipam: Client,
    pub(crate) firewall: Client,
    /// A change wakes the resources that link to [`firewalls::topic`].
    pub(crate) firewalls: Mirror<Firewall>,
}

impl Context {
    pub(crate) fn new(args: Arc<Args>, store: Store) -> anyhow::Result<Self> {
        let (firewall, waker) = (args.serve.peer(&args.firewall)?, store.waker().clone());
        let wake = move |it: &Firewall| waker.wake(&firewalls::topic(it.project(), it.name()));
        Ok(Self {
            clouds: Clouds::start(&args.clouds, &args.serve, &store, OBJECTS)?,
            ipam: args.serve.peer(&args.ipam)?,
            firewalls: Mirror::start(firewall.clone(), "", wake),
            firewall,
            store,
            args,
        })
    }
}
