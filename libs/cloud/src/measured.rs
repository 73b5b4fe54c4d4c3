//! Gives each call to a cloud its span and its metric.

use std::time::{Duration, Instant};

use async_trait::async_trait;
use fairlead_proto::Result;
use fairlead_proto::internal::{Object, ObjectType, SecurityRule};
use fairlead_proto::v1::Finding;
use fairlead_rpc::telemetry::metrics::{Label, Timer};
use tracing::{Instrument, Span};

use crate::{Cloud, Listing, ObjectExt, noun};

static CALLS: Timer = Timer::new("fairlead_cloud_call_duration_seconds", "Time that calls to a cloud took");

pub(crate) struct Measured<C> {
    pub(crate) name: String,
    pub(crate) cloud: C,
}

impl<C> Measured<C> {
    async fn time<T>(&self, verb: &str, kind: ObjectType, call: impl Future<Output = Result<T>>) -> Result<T> {
        let (began, operation) = (Instant::now(), format!("{verb} {}", noun(kind)));
        // Background reads would each start a trace of their own.
        let traced = !Span::current().is_none() || !matches!(verb, "list" | "get");
        let span = if traced { tracing::info_span!("cloud_call", cloud = self.name, operation) } else { Span::none() };
        let reply = call.instrument(span).await;
        let result = reply.as_ref().map_or_else(|it| if it.is_transient() { "unknown" } else { "failed" }, |_| "ok");
        let labels = [("cloud", self.name.clone()), ("operation", operation), ("result", result.to_owned())];
        CALLS.record(began.elapsed(), &labels.map(|(key, value)| Label::new(key, value)));
        reply
    }
}

#[async_trait]
impl<C: Cloud> Cloud for Measured<C> {
    async fn supports(&self, kind: ObjectType) -> Result<bool> {
        self.cloud.supports(kind).await
    }

    async fn list(&self, kind: ObjectType, known_version: u64) -> Result<Option<Listing>> {
        self.time("list", kind, self.cloud.list(kind, known_version)).await
    }

    async fn get(&self, project: &str, kind: ObjectType, id: &str) -> Result<Option<Object>> {
        self.time("get", kind, self.cloud.get(project, kind, id)).await
    }

    async fn create(&self, project: &str, object: &Object) -> Result<Object> {
        self.time("create", object.kind(), self.cloud.create(project, object)).await
    }

    async fn update(&self, project: &str, old: &Object, new: &Object) -> Result<Object> {
        self.time("update", old.kind(), self.cloud.update(project, old, new)).await
    }

    async fn delete(&self, project: &str, kind: ObjectType, id: &str) -> Result<()> {
        self.time("delete", kind, self.cloud.delete(project, kind, id)).await
    }

    async fn add_rules(&self, project: &str, group_id: &str, rules: &[SecurityRule]) -> Result<Object> {
        self.time("add rules to", ObjectType::SecurityGroup, self.cloud.add_rules(project, group_id, rules)).await
    }

    async fn remove_rules(&self, project: &str, group_id: &str, ids: &[String]) -> Result<Object> {
        self.time("remove rules from", ObjectType::SecurityGroup, self.cloud.remove_rules(project, group_id, ids)).await
    }

    async fn findings(&self) -> Result<Vec<Finding>> {
        self.cloud.findings().await
    }

    fn patience(&self, kind: ObjectType) -> Duration {
        self.cloud.patience(kind)
    }
}
