//! A cloud as one project may see it. What this installation made for another project does not exist here.

use std::fmt::Write;
use std::sync::Arc;
use std::time::Duration;

use fairlead_proto::internal::object::Body;
use fairlead_proto::internal::{Object, ObjectType, SecurityRule};
use fairlead_proto::{Code, Error, Result};
use ring::digest::{SHA256, digest};

use crate::object::amended;
use crate::shelf::Shelf;
use crate::{Cloud, Clouds, HOST, ObjectExt, noun};

/// A name that the inventory lacks is looked up again, unless the inventory is this fresh.
const RECENT: Duration = Duration::from_millis(500);

#[derive(Clone)]
pub struct ProjectCloud {
    pub(crate) clouds: Clouds,
    pub(crate) api: Arc<dyn Cloud>,
    pub(crate) name: String,
    pub(crate) project: String,
    /// Stands for the project in marks.
    pub(crate) digest: String,
}

impl ProjectCloud {
    pub(crate) fn new(clouds: Clouds, api: Arc<dyn Cloud>, name: &str, project: &str) -> Self {
        let mut hex = String::new();
        digest(&SHA256, project.as_bytes()).as_ref()[..6].iter().for_each(|byte| _ = write!(hex, "{byte:02x}"));
        Self { clouds, api, name: name.to_owned(), project: project.to_owned(), digest: hex }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// The host cloud picks no addresses, and has no trunks, floating IPs or server groups.
    pub fn is_host(&self) -> bool {
        self.name == HOST
    }

    pub async fn supports(&self, kind: ObjectType) -> Result<bool> {
        self.api.supports(kind).await
    }

    /// `Unsupported`, unless the cloud has objects of this type.
    pub async fn require(&self, kind: ObjectType) -> Result<()> {
        if !self.supports(kind).await? {
            return Err(Error::blocked("Unsupported", format!("cloud {:?} has no {}s", self.name, noun(kind))));
        }
        Ok(())
    }

    pub(crate) fn shelf(&self, kind: ObjectType) -> Arc<Shelf> {
        self.clouds.shelf(&self.name, kind)
    }

    fn may_see(&self, object: &Object) -> bool {
        (object.project.is_empty() || object.project == self.project)
            && self.clouds.mark(object).is_none_or(|mark| mark.project == self.digest)
    }

    /// From the inventory, in no order.
    pub async fn list(&self, kind: ObjectType) -> Result<Vec<Arc<Object>>> {
        self.list_within(kind, Duration::MAX).await
    }

    /// As `list`, but asks the cloud unless the inventory is younger than `age`.
    pub async fn list_within(&self, kind: ObjectType, age: Duration) -> Result<Vec<Arc<Object>>> {
        self.shelf(kind).select(age, |it| self.may_see(it)).await
    }

    /// From the inventory, else from the cloud. None if it does not exist, or is another project's.
    pub async fn get(&self, kind: ObjectType, id: &str) -> Result<Option<Arc<Object>>> {
        let shelf = self.shelf(kind);
        shelf.list_since(self.clouds.leased_since()).await?;
        let known = shelf.inventory().get(id, self.clouds.leased_since());
        let found = match known {
            Some(known) => known,
            // Its absence is not remembered, since the cloud may only be hiding it from this project.
            None => shelf.peek(&self.project, id).await?,
        };
        Ok(found.filter(|it| self.may_see(it)))
    }

    /// As `get`, but always asks the cloud.
    pub async fn fetch(&self, kind: ObjectType, id: &str) -> Result<Option<Arc<Object>>> {
        Ok(self.shelf(kind).peek(&self.project, id).await?.filter(|it| self.may_see(it)))
    }

    /// By id, by unique name, or a floating IP by its address. `Missing` or `Ambiguous` otherwise.
    pub async fn find(&self, kind: ObjectType, name: &str) -> Result<Arc<Object>> {
        let matches = |it: &Object| {
            let address = matches!(&it.body, Some(Body::FloatingIp(ip)) if ip.address == name);
            !name.is_empty() && (it.id == name || it.name == name || address) && self.may_see(it)
        };
        let (shelf, noun, cloud) = (self.shelf(kind), noun(kind), &self.name);
        let mut found = shelf.select(Duration::MAX, matches).await?;
        if found.len() != 1 {
            found = shelf.select(RECENT, matches).await?;
        }
        // An id wins over a name that only looks like one.
        if let Some(object) = found.iter().find(|it| it.id == name) {
            return Ok(object.clone());
        }
        match found.as_slice() {
            [object] => Ok(object.clone()),
            [] => Err(Error::blocked("Missing", format!("cloud {cloud:?} has no {noun} {name:?}"))),
            _ => Err(Error::blocked("Ambiguous", format!("cloud {cloud:?} has several {noun}s {name:?}: give an id"))),
        }
    }

    /// Gives any object the mutable fields of `wanted`, and writes nothing if it has them.
    ///
    /// If the object is no longer `current`, the error is transient and the next read is fresh.
    pub async fn update(&self, current: &Arc<Object>, wanted: &Object) -> Result<Arc<Object>> {
        match amended(current, wanted) {
            Some(new) => self.overwrite(current, &new).await,
            None => Ok(current.clone()),
        }
    }

    pub(crate) async fn overwrite(&self, current: &Object, new: &Object) -> Result<Arc<Object>> {
        if let (Some(Body::FloatingIp(old)), Some(Body::FloatingIp(new))) = (&current.body, &new.body)
            && old.port_id != new.port_id
            && !old.port_id.is_empty()
            && self
                .shelf(ObjectType::Port)
                .peek(&self.project, &old.port_id)
                .await?
                .is_some_and(|it| !self.may_see(&it))
        {
            return Err(Error::forbidden(format!("floating IP {} is in use by another project", old.address)));
        }
        let write = self.api.update(&self.project, current, new);
        let shelf = self.shelf(current.kind());
        match shelf.change(&current.id, write).await {
            // What is missing may be the object, or only something that the update names.
            Err(error)
                if error.code == Code::Aborted
                    || error.code == Code::NotFound && shelf.peek(&self.project, &current.id).await?.is_none() =>
            {
                let message = format!("{} {} changed meanwhile", noun(current.kind()), current.id);
                Err(Error::new(Code::Unavailable, STALE, message))
            }
            written => written,
        }
    }

    /// All or nothing. Returns the group. After an error, the next read is fresh.
    pub async fn add_rules(&self, group_id: &str, rules: &[SecurityRule]) -> Result<Arc<Object>> {
        let write = self.api.add_rules(&self.project, group_id, rules);
        self.shelf(ObjectType::SecurityGroup).change(group_id, write).await
    }

    /// A rule that is gone already is no error. Returns the group.
    pub async fn remove_rules(&self, group_id: &str, rule_ids: &[String]) -> Result<Arc<Object>> {
        let write = self.api.remove_rules(&self.project, group_id, rule_ids);
        self.shelf(ObjectType::SecurityGroup).change(group_id, write).await
    }
}

/// The reason of an update that was based on an old state.
pub(crate) const STALE: &str = "Stale";
