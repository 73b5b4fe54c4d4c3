//! Calls to the Kubernetes API. Objects travel as JSON values, so that nothing is compiled once per type.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Context;
use fairlead_proto::{Code, Error, Result};
use http::Method;
use http::header::{ACCEPT, CONTENT_TYPE};
use kube::api::{ApiResource, DynamicObject};
use serde_json::{Value, json};

const DEADLINE: Duration = Duration::from_secs(20);
const JSON: &str = "application/json";
/// Spares the API server from encoding a whole object that nobody reads.
const METADATA_ONLY: &str = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1,application/json";

/// A kind of Kubernetes object.
#[derive(Clone, Copy)]
pub struct Api {
    /// As in `apiVersion`.
    pub version: &'static str,
    pub kind: &'static str,
    pub plural: &'static str,
}

impl Api {
    fn path(&self, namespace: &str, name: &str) -> String {
        let root = if self.version.contains('/') { "apis" } else { "api" };
        let scope = if namespace.is_empty() { String::new() } else { format!("/namespaces/{namespace}") };
        format!("/{root}/{}{scope}/{}/{name}", self.version, self.plural).trim_end_matches('/').to_owned()
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Meta {
    /// Empty outside namespaces.
    pub namespace: String,
    pub name: String,
    pub uid: String,
    pub resource_version: String,
    pub generation: i64,
    pub labels: BTreeMap<String, String>,
    pub annotations: BTreeMap<String, String>,
    pub finalizers: Vec<String>,
    pub deleting: bool,
}

impl Meta {
    /// `NAMESPACE/NAME`, or the name alone.
    pub fn key(&self) -> String {
        if self.namespace.is_empty() { self.name.clone() } else { format!("{}/{}", self.namespace, self.name) }
    }

    pub fn has_finalizer(&self, finalizer: &str) -> bool {
        self.finalizers.iter().any(|it| it == finalizer)
    }
}

#[derive(Clone)]
pub struct Cluster(kube::Client);

impl Cluster {
    /// By `KUBECONFIG`, or from inside a pod.
    pub async fn connect() -> anyhow::Result<Self> {
        Ok(Self(kube::Client::try_default().await.context("cannot find a Kubernetes cluster")?))
    }

    /// The pod's, or that of the kubeconfig's context.
    pub fn namespace(&self) -> &str {
        self.0.default_namespace()
    }

    /// All objects of the kind, in all namespaces.
    pub fn all(&self, api: &Api) -> kube::Api<DynamicObject> {
        let (group, version) = api.version.split_once('/').unwrap_or(("", api.version));
        let resource =
            ApiResource::from_gvk_with_plural(&kube::api::GroupVersionKind::gvk(group, version, api.kind), api.plural);
        kube::Api::all_with(self.0.clone(), &resource)
    }

    async fn send(&self, method: Method, path: &str, content: &str, body: &Value) -> Result<Value> {
        let accept = if method == Method::PATCH { METADATA_ONLY } else { JSON };
        let request = http::Request::builder().method(method).uri(path);
        let body = if body.is_null() { Vec::new() } else { body.to_string().into_bytes() };
        let request =
            request.header(CONTENT_TYPE, content).header(ACCEPT, accept).body(body).map_err(Error::internal)?;
        let reply = tokio::time::timeout(DEADLINE, self.0.request_text(request)).await;
        let reply = reply.map_err(|_| Error::unavailable("Kubernetes did not answer"))?.map_err(convert)?;
        serde_json::from_str(&reply).map_err(Error::internal)
    }

    /// Asks the API server itself, not a cache.
    pub async fn get(&self, api: &Api, namespace: &str, name: &str) -> Result<Option<Value>> {
        match self.send(Method::GET, &api.path(namespace, name), JSON, &Value::Null).await {
            // A kind that is not served is also a 404, and says nothing about the object.
            Err(error) if error.code == Code::NotFound && error.message.contains(&format!("{name:?}")) => Ok(None),
            reply => reply.map(Some),
        }
    }

    /// The fresh look that comes before anything is deleted for an object that a cache lacks.
    pub async fn is_gone(&self, api: &Api, namespace: &str, name: &str, uid: Option<&str>) -> Result<bool> {
        let live = self.get(api, namespace, name).await?;
        Ok(live.is_none_or(|live| uid.is_some_and(|uid| live["metadata"]["uid"] != uid)))
    }

    pub async fn create(&self, api: &Api, namespace: &str, object: &Value) -> Result<Value> {
        self.send(Method::POST, &api.path(namespace, ""), JSON, object).await
    }

    /// Fails if the object has changed since the `resourceVersion` that it carries.
    pub async fn replace(&self, api: &Api, namespace: &str, name: &str, object: &Value) -> Result<Value> {
        self.send(Method::PUT, &api.path(namespace, name), JSON, object).await
    }

    /// A merge patch, which fails on a namesake with another uid.
    pub async fn patch(&self, api: &Api, meta: &Meta, mut patch: Value) -> Result<()> {
        patch["metadata"]["uid"] = json!(meta.uid);
        let path = api.path(&meta.namespace, &meta.name);
        self.send(Method::PATCH, &path, "application/merge-patch+json", &patch).await.map(drop)
    }

    /// Replaces the value at a JSON pointer that starts with `/status`.
    pub async fn set_status(&self, api: &Api, meta: &Meta, pointer: &str, value: &Value) -> Result<()> {
        let same = json!({"op": "test", "path": "/metadata/uid", "value": meta.uid});
        let patch = json!([same, {"op": "add", "path": pointer, "value": value}]);
        let path = api.path(&meta.namespace, &meta.name) + "/status";
        self.send(Method::PATCH, &path, "application/json-patch+json", &patch).await.map(drop)
    }

    /// Adds or removes one finalizer, if that is needed, and never loses another's.
    pub async fn set_finalizer(&self, api: &Api, meta: &Meta, finalizer: &str, present: bool) -> Result<()> {
        if meta.has_finalizer(finalizer) == present {
            return Ok(());
        }
        let others = meta.finalizers.iter().map(String::as_str).filter(|it| *it != finalizer);
        let finalizers: Vec<_> = others.chain(present.then_some(finalizer)).collect();
        let patch = json!({"metadata": {"finalizers": finalizers, "resourceVersion": meta.resource_version}});
        match self.patch(api, meta, patch).await {
            Err(error) if error.code == Code::NotFound && !present => Ok(()),
            outcome => outcome,
        }
    }
}

fn convert(error: kube::Error) -> Error {
    let kube::Error::Api(status) = error else {
        return Error::unavailable(format!("cannot reach Kubernetes: {:#}", anyhow::Error::from(error)));
    };
    let code = match status.code {
        404 => Code::NotFound,
        409 => Code::Aborted,
        401 | 403 => Code::PermissionDenied,
        400 | 422 => Code::InvalidArgument,
        _ => Code::Unavailable,
    };
    Error::new(code, &status.reason, &status.message)
}
