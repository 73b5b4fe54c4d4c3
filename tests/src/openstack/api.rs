//! OpenStack's own API, for looking at what Fairlead did and for acting behind its back. A refusal panics.

use reqwest::{Method, StatusCode};
use serde_json::{Value, json};

use super::text;
use crate::eventually;

/// Paths are those under a service's version, such as `ports/ID`. Their first word tells the service.
#[derive(Clone)]
pub struct Api {
    http: reqwest::Client,
    token: String,
    identity: String,
    image: String,
    pub(super) network: String,
    pub(super) compute: String,
}

impl Api {
    /// To the project that has the user's name.
    pub async fn log_in(auth_url: &str, user: &str, password: &str) -> Self {
        let http = reqwest::Client::builder().no_proxy().build().expect("a client");
        let domain = json!({"id": "default"});
        let credentials = json!({"user": {"name": user, "domain": domain, "password": password}});
        let identity = json!({"methods": ["password"], "password": credentials});
        let auth = json!({"auth": {"identity": identity, "scope": {"project": {"name": user, "domain": domain}}}});
        let reply = http.post(format!("{auth_url}/auth/tokens")).json(&auth).send().await.expect("Keystone answers");
        let token = reply.headers()["x-subject-token"].to_str().expect("a token is ASCII").to_owned();
        let body: Value = reply.json().await.expect("a token has a body");
        let url = |kind: &str| {
            let service = body["token"]["catalog"].as_array().into_iter().flatten().find(|it| it["type"] == kind);
            text(&service.expect("the catalog has it")["endpoints"][0]["url"])
        };
        let (image, network) = (url("image") + "/v2", url("network") + "/v2.0");
        Self { http, token, identity: auth_url.to_owned(), image, network, compute: url("compute") }
    }

    /// The one call that does not panic on a refusal. A null body is none.
    pub async fn call(&self, method: Method, path: &str, body: Value) -> (StatusCode, Value) {
        let base = match path.split(['/', '?']).next().unwrap_or_default() {
            "projects" | "users" | "roles" => &self.identity,
            "images" => &self.image,
            word if word.starts_with("os-") || ["servers", "flavors"].contains(&word) => &self.compute,
            _ => &self.network,
        };
        let mut request = self.http.request(method, format!("{base}/{path}")).header("x-auth-token", &self.token);
        request = request.header("openstack-api-version", "compute 2.72");
        let reply = if body.is_null() { request } else { request.json(&body) }.send().await.expect("the lab answers");
        (reply.status(), reply.json().await.unwrap_or_default())
    }

    async fn must(&self, method: Method, path: &str, body: Value) -> Value {
        let (status, reply) = self.call(method.clone(), path, body).await;
        assert!(status.is_success(), "{method} {path}: {status} {reply}");
        reply
    }

    /// Neutron fails a listing if one of its items is deleted meanwhile, so that is asked again.
    pub async fn get(&self, path: &str) -> Value {
        eventually(&format!("GET {path} is answered"), async || {
            let (status, reply) = self.call(Method::GET, path, Value::Null).await;
            anyhow::ensure!(!status.is_server_error(), "{status} {reply}");
            assert!(status.is_success(), "GET {path}: {status} {reply}");
            Ok(reply)
        })
        .await
    }

    pub async fn post(&self, path: &str, body: Value) -> Value {
        self.must(Method::POST, path, body).await
    }

    pub async fn put(&self, path: &str, body: Value) -> Value {
        self.must(Method::PUT, path, body).await
    }

    pub async fn delete(&self, path: &str) {
        self.must(Method::DELETE, path, Value::Null).await;
    }

    /// Returns the id. `kind` is singular, as in JSON: `security_group`.
    pub async fn create(&self, kind: &str, fields: Value) -> String {
        text(&self.post(&format!("{}s", kind.replace('_', "-")), json!({kind: fields})).await[kind]["id"])
    }

    /// `path` is a collection, such as `security-groups` or `ports?name=web-0`.
    pub async fn list(&self, path: &str) -> Vec<Value> {
        let reply = self.get(if path == "servers" { "servers/detail" } else { path }).await;
        let lists = reply.as_object().into_iter().flatten().filter(|(key, _)| !key.ends_with("links"));
        lists.filter_map(|(_, list)| list.as_array()).flatten().cloned().collect()
    }

    /// The only item of the collection with that name.
    pub async fn named(&self, path: &str, name: &str) -> Value {
        let mut items = self.list(path).await;
        items.retain(|it| it["name"] == name);
        assert_eq!(items.len(), 1, "{path} named {name}: {items:?}");
        items.remove(0)
    }

    /// The path of a user's role in a project.
    pub(super) async fn grant(&self, project: &str, user: &str, role: &str) -> String {
        format!("projects/{project}/users/{user}/roles/{}", text(&self.named("roles", role).await["id"]))
    }
}
