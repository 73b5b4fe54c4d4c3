//! The shim's side of the gateway: how it names, marks and writes what one cluster owns.

use std::collections::HashMap;
use std::fmt::{self, Display};
use std::hash::{BuildHasher, RandomState};
use std::str::FromStr;
use std::sync::Mutex;
use std::time::Duration;

use anyhow::Context;
use fairlead_proto::v1::{AddressPool, Allocation, DeleteRequest, Metadata};
use fairlead_proto::{AnyResource, ApplyRequest, Code, Error, Kind, KindInfo, Result, fields};
use fairlead_rpc::Client;
use futures::future::try_join_all;

use crate::cluster::{Api, Cluster};

pub const CLUSTER: &str = "kube.fairlead.dev/cluster";
/// The uid of kube-system, which tells apart two clusters that were given one id.
const CLUSTER_UID: &str = "kube.fairlead.dev/cluster-uid";
/// The controller that keeps the resource.
const ROLE: &str = "kube.fairlead.dev/for";
/// The uid of the Kubernetes object that it stands for.
pub const UID: &str = "kube.fairlead.dev/uid";

const NAMESPACES: Api = Api { version: "v1", kind: "Namespace", plural: "namespaces" };

/// Has no dot, so no cluster's names start like another's.
#[derive(Clone, Debug)]
pub struct ClusterId(String);

impl FromStr for ClusterId {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        dns_label(text).map(Self)
    }
}

pub fn dns_label(text: &str) -> Result<String, &'static str> {
    let valid = fields::name("", text).is_ok() && text.len() <= 32 && !text.contains('.');
    valid
        .then(|| text.to_owned())
        .ok_or("use at most 32 lower-case letters, digits and '-', with a letter or digit at each end")
}

impl Display for ClusterId {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.0)
    }
}

impl ClusterId {
    pub fn owner(&self) -> String {
        format!("kube:{self}")
    }

    /// `CLUSTER.PART.PART`. One that would be too long ends in a hash instead.
    pub fn name(&self, parts: &[&str]) -> String {
        let name = format!("{self}.{}", parts.join("."));
        if name.len() <= 253 {
            name
        } else {
            format!("{}-{:016x}", &name[..name.floor_char_boundary(236)], stable_hash(&name))
        }
    }
}

/// FNV-1a, because the result must never change.
pub fn stable_hash(text: &str) -> u64 {
    text.bytes().fold(0xcbf2_9ce4_8422_2325, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3))
}

pub struct Fairlead {
    pub gateway: Client,
    pub id: ClusterId,
    cluster_uid: String,
    /// By kind and name. Services put specs in canonical form, so a spec cannot be compared with what is stored.
    sent: Mutex<HashMap<(&'static str, String), Sent>>,
    hasher: RandomState,
}

struct Sent {
    hash: u64,
    etag: String,
    revision: i64,
}

impl Fairlead {
    /// Waits for Kubernetes and for ipam. The other services may need the pod network, which needs the Nodes' ranges.
    pub async fn join(gateway: Client, id: ClusterId, cluster: &Cluster) -> anyhow::Result<Self> {
        let system = patiently(|| cluster.get(&NAMESPACES, "", "kube-system")).await?;
        let system = system.context("the cluster has no namespace kube-system")?;
        let cluster_uid = system["metadata"]["uid"].as_str().unwrap_or_default().to_owned();
        let fairlead = Self { gateway, id, cluster_uid, sent: Mutex::default(), hasher: RandomState::new() };
        let checks = crate::crds::kinds().map(async |kind| match kind.name() {
            AddressPool::KIND | Allocation::KIND => patiently(|| fairlead.check_id(kind)).await,
            _ => fairlead.check_id(kind).await.or_else(|error| error.is_transient().then_some(()).ok_or(error)),
        });
        try_join_all(checks).await?;
        Ok(fairlead)
    }

    /// Waits for the other services too.
    pub async fn join_fully(&self) -> Result<()> {
        try_join_all(crate::crds::kinds().map(|kind| patiently(move || self.check_id(kind)))).await.map(drop)
    }

    /// Refuses an id that another cluster uses: each would clean up the other's resources.
    async fn check_id(&self, kind: &'static KindInfo) -> Result<()> {
        let Self { id, cluster_uid, .. } = self;
        let found = self.gateway.list_any(kind, &format!("{CLUSTER}={id},{CLUSTER_UID}!={cluster_uid}")).await?;
        if found.iter().all(|it| it.metadata.owner != id.owner()) {
            return Ok(());
        }
        let remedy = format!("choose another id or, if that cluster is gone, run `fairlead kube forget {id}`");
        let plural = &kind.options.plural;
        Err(Error::conflict("IdInUse", format!("another cluster has {plural} under the id {id}: {remedy}")))
    }

    /// Selects what the controller `role` marked.
    pub fn selector(&self, role: &str) -> String {
        format!("{CLUSTER}={},{ROLE}={role}", self.id)
    }

    /// Makes the resource this cluster's, and the business of the controller `role`.
    pub fn mark(&self, metadata: &mut Metadata, role: &str) {
        metadata.owner = self.id.owner();
        let marks = [(CLUSTER, self.id.0.as_str()), (CLUSTER_UID, &self.cluster_uid), (ROLE, role)];
        metadata.labels.extend(marks.map(|(key, value)| (key.to_owned(), value.to_owned())));
    }

    /// Applies `wanted`, unless `stored` came of applying the same. Gives the revision from which it is in force.
    pub async fn ensure<K: Kind>(&self, wanted: &K, stored: Option<&K>) -> Result<i64> {
        let kind = KindInfo::find(K::KIND).expect("every kind is in the descriptors");
        self.ensure_any(kind, AnyResource::of(wanted), &wanted.encode_to_vec(), stored.map(Kind::metadata)).await
    }

    /// `source` is what the resource was made from. Its own encoding may order a map differently each time.
    pub async fn ensure_any(
        &self,
        kind: &'static KindInfo,
        resource: AnyResource,
        source: &[u8],
        stored: Option<&Metadata>,
    ) -> Result<i64> {
        let (key, hash) = ((kind.name(), resource.metadata.name.clone()), self.hasher.hash_one(source));
        let sent = || self.sent.lock().expect("editing a map does not panic");
        let in_force = |(sent, stored): &(&Sent, &Metadata)| {
            sent.hash == hash && (stored.etag == sent.etag || stored.revision < sent.revision)
        };
        if let Some((sent, _)) = sent().get(&key).zip(stored).filter(in_force) {
            return Ok(sent.revision);
        }
        match self.gateway.call(kind.apply(), &ApplyRequest { resource, validate_only: false }).await {
            Ok(reply) => {
                let Metadata { etag, revision, .. } = reply.resource.metadata;
                sent().insert(key, Sent { hash, etag, revision });
                Ok(revision)
            }
            Err(error) => {
                // The write may have taken effect.
                if error.is_transient() {
                    sent().remove(&key);
                }
                Err(error)
            }
        }
    }

    /// Deletes what this cluster has under that name, and says whether it is gone. A non-empty `uid` must match.
    pub async fn delete(&self, kind: &str, name: &str, uid: &str) -> Result<bool> {
        let kind = KindInfo::find(kind).expect("every kind is in the descriptors");
        self.sent.lock().expect("editing a map does not panic").remove(&(kind.name(), name.to_owned()));
        let (name, uid, owner) = (name.to_owned(), uid.to_owned(), Some(self.id.owner()));
        match self.gateway.call(kind.delete(), &DeleteRequest { name, uid, owner, etag: String::new() }).await {
            Err(error) if error.code == Code::NotFound || error.reason == "OtherOwner" => Ok(true),
            reply => Ok(reply?.gone),
        }
    }
}

async fn patiently<T, Call: Future<Output = Result<T>>>(call: impl Fn() -> Call) -> Result<T> {
    loop {
        match call().await {
            Err(error) if error.is_transient() => tracing::warn!(%error, "waiting to start"),
            outcome => return outcome,
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

/// Where a cluster's resources of one kind are, by name. The token settles the project.
pub fn named<K: Kind>(mirror: &fairlead_rpc::Mirror<K>, name: &str) -> Result<Option<std::sync::Arc<K>>> {
    let all = mirror.all()?;
    Ok(all.get_min().and_then(|((project, _), _)| all.get(&(project.clone(), name.to_owned())).cloned()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_node_names_stay_valid_and_distinct() {
        let id: ClusterId = "prod".parse().unwrap();
        let [a, b] = ["a", "b"].map(|end| id.name(&["pods", &("n.".repeat(126) + end)]));
        assert!(a != b && fields::name("", &a).is_ok(), "{a}");
    }
}
