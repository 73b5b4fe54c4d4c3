//! A frontend's floating IP: one that Fairlead makes, or one that the user brought and that is never deleted.

use fairlead_cloud::{Clouds, Held, ObjectExt, ProjectCloud, object};
use fairlead_proto::internal::object::Body;
use fairlead_proto::internal::{FloatingIp, Frontend, Object, ObjectType};
use fairlead_proto::v1::DefaultNetwork;
use fairlead_proto::{Error, Kind, Result};
use fairlead_store::Task;

use super::{SERVING, status, topology};

const SLOT: &str = "floating";

pub fn is_wanted(default: &DefaultNetwork) -> bool {
    !default.floating_network.is_empty() || !default.floating_ip.is_empty()
}

pub struct Floating<'a> {
    pub task: &'a Task<Frontend>,
    pub clouds: &'a Clouds,
    pub cloud: &'a ProjectCloud,
    pub port_id: &'a str,
}

impl Floating<'_> {
    /// Returns the address that is now attached, or an empty one for an internal balancer.
    pub async fn attach(&self, wanted: &DefaultNetwork) -> Result<String> {
        if !wanted.floating_ip.is_empty() {
            let brought = self.cloud.find(ObjectType::FloatingIp, &wanted.floating_ip).await?;
            return self.attach_brought(wanted, &brought).await;
        }
        if wanted.floating_network.is_empty() {
            return self.give_up(wanted.keep_floating_ip).await.map(|()| String::new());
        }
        let network_id = self.cloud.find(ObjectType::Network, &wanted.floating_network).await?.id.clone();
        self.return_brought().await?;
        if matches!(self.cloud.held(self.task, SLOT).await?, Held::Is(it) if it.floating_ip().network_id != network_id)
        {
            self.give_up(wanted.keep_floating_ip).await?;
        }
        let body = FloatingIp { network_id, port_id: self.port_id.to_owned(), ..FloatingIp::default() };
        let made = self.cloud.ensure(self.task, SLOT, &object("", Body::FloatingIp(body))).await?;
        Ok(made.floating_ip().address.clone())
    }

    async fn attach_brought(&self, wanted: &DefaultNetwork, brought: &Object) -> Result<String> {
        let FloatingIp { address, port_id: holder, .. } = brought.floating_ip();
        // Naming the one that Fairlead made is how a user takes it over.
        if matches!(self.cloud.held(self.task, SLOT).await?, Held::Is(made) if made.id == brought.id) {
            self.cloud.let_go(self.task, SLOT).await?;
        } else if self.clouds.mark(brought).is_some() {
            return Err(Error::conflict(
                "FloatingIpInUse",
                format!("floating IP {address} belongs to another balancer"),
            ));
        }
        let taken_from = Some(holder.clone()).filter(|holder| !holder.is_empty() && holder != self.port_id);
        if let Some(holder) = &taken_from {
            self.check_adoption(wanted, brought, holder)?;
        }
        if self.task.resource.status.brought_floating_id != brought.id {
            self.give_up(wanted.keep_floating_ip).await?;
        }
        let id = brought.id.clone();
        let record = self.task.update_status(move |status, _| {
            status.brought_floating_id.clone_from(&id);
            taken_from.iter().for_each(|port| status.adopted_from_port_id.clone_from(port));
        });
        record.await?;
        self.point(&brought.id, self.port_id).await.map(|()| address.clone())
    }

    /// It is taken once, and only by balancers that can serve. Whoever moves it back afterwards keeps it.
    fn check_adoption(&self, wanted: &DefaultNetwork, brought: &Object, holder: &str) -> Result<()> {
        let (address, known) = (&brought.floating_ip().address, &self.task.resource.status);
        let moved_back = known.brought_floating_id == brought.id && known.floating_address == *address;
        if !wanted.adopt_floating_ip || moved_back {
            return Err(Error::conflict(
                "FloatingIpInUse",
                format!("floating IP {address} is attached to port {holder}"),
            ));
        }
        let view = self.task.view();
        let mut balancers = topology::balancers_of(&view, &self.task.key);
        if !balancers.all(|it| it.is(SERVING) && status::check_endpoints(&it.status).is_ok()) {
            let message =
                format!("floating IP {address} stays on port {holder} until every listener has a healthy endpoint");
            return Err(Error::blocked("AdoptionWaits", message));
        }
        Ok(())
    }

    /// Leaves the frontend without one.
    pub async fn give_up(&self, keep: bool) -> Result<()> {
        self.return_brought().await?;
        match self.cloud.held(self.task, SLOT).await? {
            Held::Is(made) if keep => {
                self.point(&made.id, "").await?;
                tracing::info!(address = made.floating_ip().address, "keeping the floating IP in the cloud");
                self.cloud.let_go(self.task, SLOT).await
            }
            _ => self.cloud.release(self.task, SLOT).await,
        }
    }

    async fn return_brought(&self) -> Result<()> {
        let id = &self.task.resource.status.brought_floating_id;
        if id.is_empty() {
            return Ok(());
        }
        if self.cloud.get(ObjectType::FloatingIp, id).await?.is_some_and(|it| it.floating_ip().port_id == self.port_id)
        {
            self.point(id, "").await?;
        }
        self.task.update_status(|status, _| status.brought_floating_id.clear()).await
    }

    async fn point(&self, id: &str, port_id: &str) -> Result<()> {
        let Some(current) = self.cloud.get(ObjectType::FloatingIp, id).await? else {
            return Err(Error::blocked("Missing", format!("floating IP {id} was deleted")));
        };
        let body = FloatingIp { port_id: port_id.to_owned(), ..current.floating_ip().clone() };
        let wanted = Object { body: Some(Body::FloatingIp(body)), ..Object::clone(&current) };
        self.cloud.update(&current, &wanted).await.map(drop)
    }
}
