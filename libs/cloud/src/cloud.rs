//! What each cloud implements.

use std::time::Duration;

use async_trait::async_trait;
use fairlead_proto::Result;
use fairlead_proto::internal::{Object, ObjectType, SecurityRule};
use fairlead_proto::v1::Finding;

/// Calls are slow, and a write that ends in a transient error may have taken effect, or may still.
/// After any other error it has not, except that `update` may have set some fields.
///
/// `project` is Fairlead's. A cloud that cannot keep projects apart ignores it.
#[async_trait]
pub trait Cloud: Send + Sync + 'static {
    async fn supports(&self, kind: ObjectType) -> Result<bool>;

    /// The objects of all projects, and none of a type that is not supported. None if `known_version` still holds.
    async fn list(&self, kind: ObjectType, known_version: u64) -> Result<Option<Listing>>;

    /// None only if the cloud says that it does not exist.
    async fn get(&self, project: &str, kind: ObjectType, id: &str) -> Result<Option<Object>>;

    /// One write, never repeated. What a cloud cannot take in that write, such as a port's tags, is left to `update`.
    async fn create(&self, project: &str, object: &Object) -> Result<Object>;

    /// Sets the mutable fields in which `new` differs from `old`. `Aborted` if the object is no longer `old`.
    async fn update(&self, project: &str, old: &Object, new: &Object) -> Result<Object>;

    /// What is gone already is no error, and what is in use is, but for an attached port. A server may outlast the call.
    async fn delete(&self, project: &str, kind: ObjectType, id: &str) -> Result<()>;

    /// All or nothing. Returns the group.
    async fn add_rules(&self, project: &str, group_id: &str, rules: &[SecurityRule]) -> Result<Object>;

    /// A rule that is gone already is no error. Returns the group.
    async fn remove_rules(&self, project: &str, group_id: &str, rule_ids: &[String]) -> Result<Object>;

    /// What the cloud knows to be wrong with itself.
    async fn findings(&self) -> Result<Vec<Finding>> {
        Ok(Vec::new())
    }

    /// How long to wait for a create of unknown outcome to show, before making another that could get in its way.
    fn patience(&self, _kind: ObjectType) -> Duration {
        Duration::ZERO
    }
}

pub struct Listing {
    pub objects: Vec<Object>,
    /// 0 if the cloud keeps no count of its changes.
    pub version: u64,
}
