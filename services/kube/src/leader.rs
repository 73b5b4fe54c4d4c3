//! Leader election on a Lease, by the rules of Kubernetes' own controllers: expiry is judged on the
//! local clock alone, and a leader that cannot renew stops before another may start.

use std::time::{Duration, SystemTime};

use anyhow::bail;
use fairlead_proto::{Code, Result};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::cluster::{Api, Cluster};
use crate::fairlead::ClusterId;

const LEASES: Api = Api { version: "coordination.k8s.io/v1", kind: "Lease", plural: "leases" };
const DURATION: Duration = Duration::from_secs(15);
const RENEW_WITHIN: Duration = Duration::from_secs(10);
const PERIOD: Duration = Duration::from_secs(2);

pub struct Lease {
    cluster: Cluster,
    name: String,
    identity: String,
}

impl Lease {
    pub fn new(cluster: &Cluster, id: &ClusterId) -> Self {
        let identity = format!("{}_{}", std::env::var("HOSTNAME").unwrap_or_default(), uuid::Uuid::new_v4());
        Self { cluster: cluster.clone(), name: format!("fairlead-{id}"), identity }
    }

    /// Waits for the lease, and does `work` for as long as it is held.
    pub async fn while_held(&self, work: impl Future<Output = anyhow::Result<()>>) -> anyhow::Result<()> {
        let mut seen = (Value::Null, Instant::now());
        let mut renewed = loop {
            let asked = Instant::now();
            match self.claim(&mut seen).await {
                Ok(true) => break asked,
                Err(error) if error.code != Code::Aborted => tracing::warn!(%error, "cannot take the lease"),
                _ => {}
            }
            sleep(PERIOD / 2).await;
        };
        let keep = async {
            loop {
                sleep(PERIOD).await;
                let asked = Instant::now();
                match timeout_at(renewed + RENEW_WITHIN, self.claim(&mut seen)).await {
                    Ok(Ok(true)) => renewed = asked,
                    Ok(Err(error)) if renewed.elapsed() < RENEW_WITHIN => {
                        tracing::warn!(%error, "cannot renew the lease")
                    }
                    _ => bail!("lost the lease {}", self.name),
                }
            }
        };
        tokio::select! {
            biased;
            lost = keep => lost,
            outcome = work => outcome,
        }
    }

    /// `seen` is the last record that we read, and when it first looked so.
    async fn claim(&self, seen: &mut (Value, Instant)) -> Result<bool> {
        let (namespace, now) =
            (self.cluster.namespace(), humantime::format_rfc3339_micros(SystemTime::now()).to_string());
        let spec =
            json!({"holderIdentity": self.identity, "leaseDurationSeconds": DURATION.as_secs(), "renewTime": now});
        let Some(mut lease) = self.cluster.get(&LEASES, namespace, &self.name).await? else {
            self.cluster.create(&LEASES, namespace, &json!({"metadata": {"name": self.name}, "spec": spec})).await?;
            return Ok(true);
        };
        if lease["spec"] != seen.0 {
            *seen = (lease["spec"].clone(), Instant::now());
        }
        let holder = lease["spec"]["holderIdentity"].as_str().unwrap_or_default();
        if !holder.is_empty() && holder != self.identity && seen.1.elapsed() < DURATION {
            return Ok(false);
        }
        lease["spec"] = spec;
        self.cluster.replace(&LEASES, namespace, &self.name, &lease).await?;
        Ok(true)
    }

    /// Lets a standby start at once. If this fails, the lease expires.
    pub async fn release(&self) {
        let release = async {
            let namespace = self.cluster.namespace();
            let lease = self.cluster.get(&LEASES, namespace, &self.name).await.ok()?;
            let mut lease = lease.filter(|lease| lease["spec"]["holderIdentity"] == self.identity)?;
            lease["spec"]["holderIdentity"] = json!("");
            self.cluster.replace(&LEASES, namespace, &self.name, &lease).await.ok()
        };
        _ = timeout(PERIOD, release).await;
    }
}
