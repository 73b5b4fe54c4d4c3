//! OpenStack, through Keystone, Neutron, Nova and Glance.

pub(crate) mod config;
mod mark;
mod networks;
mod neutron;
mod nova;
mod refusal;
mod session;
mod wire;

use std::collections::HashMap;
use std::path::Path;
use std::time::Duration;

use async_trait::async_trait;
use fairlead_proto::internal::object::Body;
use fairlead_proto::internal::{Object, ObjectType, SecurityRule};
use fairlead_proto::{Error, Result};
use serde_json::Value;
use tokio::sync::{Mutex, OnceCell};
use tokio::time::Instant;

use self::config::Config;
use self::networks::Networks;
use self::session::{Call, Service, Session};
use crate::{Cloud, Listing, ObjectExt};

/// How long an image's or a flavor's name stands for the same id.
const NAME_MEMORY: Duration = Duration::from_secs(30);
/// Nova binds ports only after it has accepted a server, so two that were both accepted would fight over them.
const SERVER_PATIENCE: Duration = Duration::from_secs(5);

/// Ids by name, with the time of their look-up.
type Names = Mutex<HashMap<String, (Instant, String)>>;

pub struct OpenStack {
    session: Session,
    /// The aliases of Neutron's.
    extensions: OnceCell<Vec<String>>,
    images: Names,
    flavors: Names,
}

impl OpenStack {
    pub(crate) fn new(config: Config) -> anyhow::Result<Self> {
        let (extensions, images, flavors) = Default::default();
        Ok(Self { session: Session::new(config)?, extensions, images, flavors })
    }

    /// One entry of a clouds.yaml, as it is now.
    pub fn from_file(file: &Path, name: &str) -> anyhow::Result<Self> {
        let entry = config::load(file)?.remove(name).unwrap_or_else(|| Err(format!("there is no cloud {name:?}")));
        Self::new(entry.map_err(anyhow::Error::msg)?)
    }

    async fn has_extension(&self, alias: &str) -> Result<bool> {
        let read = async || {
            let mut reply = self.session.call(Service::Network.get(&["extensions"])).await?;
            let extensions: Vec<Value> = session::part(&mut reply, "extensions")?;
            Ok::<_, Error>(extensions.iter().map(|it| wire::text(&it["alias"])).collect())
        };
        Ok(self.extensions.get_or_try_init(read).await?.iter().any(|it| it == alias))
    }

    async fn networks(&self) -> Result<Networks<'_>> {
        Ok(Networks { session: &self.session, has_routers: self.has_extension("router").await? })
    }

    async fn image_id(&self, name: &str) -> Result<String> {
        remembered(&self.images, name, async {
            if is_id(name) && self.session.unless_gone(Service::Image.get(&["images", name])).await?.is_some() {
                return Ok(name.to_owned());
            }
            let query = [("name", name), ("status", "active")];
            let images =
                self.session.pages(Call { query: &query, ..Service::Image.get(&["images"]) }, "images").await?;
            only_one("image", name, &images)
        })
        .await
    }

    async fn flavor_id(&self, name: &str) -> Result<String> {
        remembered(&self.flavors, name, async {
            let all = Call { query: &[("is_public", "None")], ..Service::Compute.get(&["flavors"]) };
            only_one("flavor", name, &self.session.pages(all, "flavors").await?)
        })
        .await
    }
}

async fn remembered(names: &Names, name: &str, look_up: impl Future<Output = Result<String>>) -> Result<String> {
    let mut names = names.lock().await;
    names.retain(|_, (time, _)| time.elapsed() < NAME_MEMORY);
    if !names.contains_key(name) {
        names.insert(name.to_owned(), (Instant::now(), look_up.await?));
    }
    Ok(names[name].1.clone())
}

/// The id of the item with this id, or else with this name.
fn only_one(noun: &str, name: &str, items: &[Value]) -> Result<String> {
    let by = |key: &str| items.iter().filter(|it| it[key] == name).collect::<Vec<_>>();
    match (by("id").as_slice(), by("name").as_slice()) {
        ([item, ..], _) | ([], [item]) => Ok(wire::text(&item["id"])),
        ([], []) => Err(Error::blocked("Missing", format!("the cloud has no {noun} {name:?}"))),
        _ => Err(Error::blocked("Ambiguous", format!("the cloud has several {noun}s {name:?}: give an id"))),
    }
}

/// Nothing else may go into a path, where `detail` or `..` would mean something.
fn is_id(text: &str) -> bool {
    matches!(text.len(), 32 | 36) && text.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'-')
}

#[async_trait]
impl Cloud for OpenStack {
    async fn supports(&self, kind: ObjectType) -> Result<bool> {
        match kind {
            ObjectType::Trunk => self.has_extension("trunk").await,
            ObjectType::FloatingIp => self.has_extension("router").await,
            _ => Ok(true),
        }
    }

    async fn list(&self, kind: ObjectType, _: u64) -> Result<Option<Listing>> {
        let objects = match kind {
            _ if !self.supports(kind).await? => Vec::new(),
            ObjectType::Server | ObjectType::ServerGroup => nova::list(&self.session, kind).await?,
            ObjectType::Network => self.networks().await?.list().await?,
            _ => neutron::list(&self.session, kind).await?,
        };
        Ok(Some(Listing { objects, version: 0 }))
    }

    async fn get(&self, _: &str, kind: ObjectType, id: &str) -> Result<Option<Object>> {
        match kind {
            _ if !is_id(id) => Ok(None),
            ObjectType::Server | ObjectType::ServerGroup => nova::get(&self.session, kind, id).await,
            ObjectType::Network => self.networks().await?.get(id).await,
            _ => neutron::get(&self.session, kind, id).await,
        }
    }

    async fn create(&self, _: &str, object: &Object) -> Result<Object> {
        match &object.body {
            Some(Body::Server(server)) => {
                let (image, flavor) = tokio::try_join!(self.image_id(&server.image), self.flavor_id(&server.flavor))?;
                nova::create_server(&self.session, object, &image, &flavor).await
            }
            Some(Body::ServerGroup(group)) => nova::create_group(&self.session, object, group).await,
            _ => neutron::create(&self.session, object).await,
        }
    }

    async fn update(&self, _: &str, old: &Object, new: &Object) -> Result<Object> {
        match old.kind() {
            ObjectType::Server | ObjectType::ServerGroup => nova::update(&self.session, old, new).await,
            ObjectType::Network => self.networks().await?.update(old, new).await,
            _ => neutron::update(&self.session, old, new).await,
        }
    }

    async fn delete(&self, _: &str, kind: ObjectType, id: &str) -> Result<()> {
        match kind {
            _ if !is_id(id) => Ok(()),
            ObjectType::Server | ObjectType::ServerGroup => nova::delete(&self.session, kind, id).await,
            ObjectType::Network => self.networks().await?.delete(id).await,
            _ => neutron::delete(&self.session, kind, id).await,
        }
    }

    async fn add_rules(&self, _: &str, group_id: &str, rules: &[SecurityRule]) -> Result<Object> {
        neutron::add_rules(&self.session, group_id, rules).await
    }

    async fn remove_rules(&self, _: &str, group_id: &str, rule_ids: &[String]) -> Result<Object> {
        neutron::remove_rules(&self.session, group_id, rule_ids).await
    }

    fn patience(&self, kind: ObjectType) -> Duration {
        if kind == ObjectType::Server { SERVER_PATIENCE } else { Duration::ZERO }
    }
}
