//! Logged-in HTTP calls to one OpenStack project: bounded in number and time, and repeated only where that is safe.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use backon::{ExponentialBuilder, Retryable};
use fairlead_proto::{Code, Error, Result};
use reqwest::{Certificate, Identity, Method, RequestBuilder, StatusCode, Url, redirect};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::sync::{Mutex, Semaphore};
use tokio::time::Instant;

use super::config::Config;
use super::refusal::refusal;

/// Calls in flight to each of a cloud's services, so that a slow Nova holds up no port.
const CONCURRENT_CALLS: usize = 8;
const CONNECT: Duration = Duration::from_secs(10);
const DEADLINE: Duration = Duration::from_secs(90);
/// Refused credentials are not tried more often than this, since Keystone may lock the user out.
const LOGIN_PAUSE: Duration = Duration::from_secs(15);
const PAGE: usize = 1000;
/// Stein's, the first with a boot volume's type.
const NOVA_VERSION: &str = "compute 2.67";

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Service {
    Identity,
    Network,
    Compute,
    Image,
}

impl Service {
    /// Its type in the catalog, and the version that catalogs may leave out of its URL.
    fn catalog_entry(self) -> (&'static str, &'static str) {
        match self {
            Self::Identity => ("identity", "v3"),
            Self::Network => ("network", "v2.0"),
            Self::Compute => ("compute", "v2.1"),
            Self::Image => ("image", "v2"),
        }
    }
}

impl fmt::Display for Service {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(["Keystone", "Neutron", "Nova", "Glance"][*self as usize])
    }
}

pub(super) struct Call<'a> {
    pub(super) service: Service,
    pub(super) method: Method,
    pub(super) path: &'a [&'a str],
    pub(super) query: &'a [(&'a str, &'a str)],
    pub(super) body: Option<Value>,
    /// The Neutron revision that the object must still have, or 0.
    pub(super) revision: u64,
}

impl Service {
    pub(super) fn get<'a>(self, path: &'a [&'a str]) -> Call<'a> {
        Call { service: self, method: Method::GET, path, query: &[], body: None, revision: 0 }
    }

    pub(super) fn post<'a>(self, path: &'a [&'a str], body: Value) -> Call<'a> {
        Call { method: Method::POST, body: Some(body), ..self.get(path) }
    }

    pub(super) fn put<'a>(self, path: &'a [&'a str], body: Value) -> Call<'a> {
        Call { method: Method::PUT, ..self.post(path, body) }
    }

    pub(super) fn delete<'a>(self, path: &'a [&'a str]) -> Call<'a> {
        Call { method: Method::DELETE, ..self.get(path) }
    }
}

struct Token {
    secret: String,
    project_id: String,
    catalog: Value,
}

enum Login {
    None,
    Valid(Arc<Token>),
    Failed(Instant, Error),
}

pub(super) struct Session {
    config: Config,
    http: reqwest::Client,
    login: Mutex<Login>,
    permits: [Semaphore; 4],
}

impl Session {
    pub(super) fn new(config: Config) -> anyhow::Result<Self> {
        // A redirect would carry the token to wherever it leads.
        let mut http = reqwest::Client::builder()
            .user_agent(concat!("fairlead/", env!("CARGO_PKG_VERSION")))
            .redirect(redirect::Policy::none())
            .connect_timeout(CONNECT)
            .timeout(DEADLINE)
            // Shorter than Apache's, so that no write is sent on a connection that is being closed.
            .pool_idle_timeout(Duration::from_secs(4))
            .danger_accept_invalid_certs(!config.verify);
        if let Some(pem) = &config.ca_pem {
            let roots = Certificate::from_pem_bundle(pem)?;
            anyhow::ensure!(!roots.is_empty(), "its cacert holds no certificate");
            http =
                roots.into_iter().fold(http.tls_built_in_root_certs(false), |http, it| http.add_root_certificate(it));
        }
        if let Some(pem) = &config.identity_pem {
            http = http.identity(Identity::from_pem(pem)?);
        }
        let permits = std::array::from_fn(|_| Semaphore::new(CONCURRENT_CALLS));
        Ok(Self { config, http: http.build()?, login: Mutex::new(Login::None), permits })
    }

    pub(super) async fn project_id(&self) -> Result<String> {
        Ok(self.token(None).await?.project_id.clone())
    }

    /// Logs in if there is no token, or only the `refused` one. Expiry needs no clock: it is a 401 like any other.
    async fn token(&self, refused: Option<&Arc<Token>>) -> Result<Arc<Token>> {
        let asked = Instant::now();
        let mut login = self.login.lock().await;
        match &*login {
            Login::Valid(token) if refused.is_none_or(|it| !Arc::ptr_eq(it, token)) => return Ok(token.clone()),
            Login::Failed(time, error) if *time > asked || !error.is_transient() && time.elapsed() < LOGIN_PAUSE => {
                return Err(error.clone());
            }
            _ => {}
        }
        let token = self.log_in().await.map(Arc::new);
        *login = token.clone().map_or_else(|error| Login::Failed(Instant::now(), error), Login::Valid);
        token
    }

    async fn log_in(&self) -> Result<Token> {
        let request = self.http.post(self.config.tokens_url.clone()).json(&self.config.login);
        let mut reply = exchange(Service::Identity, request).await?;
        match reply.token.filter(|_| reply.status.is_success()) {
            Some(secret) => Ok(Token {
                secret,
                project_id: reply.body["token"]["project"]["id"].as_str().unwrap_or_default().to_owned(),
                catalog: reply.body.pointer_mut("/token/catalog").map(Value::take).unwrap_or_default(),
            }),
            // Keystone's own words may name the user, and its 404 must not pass for an object's.
            None if reply.status.is_client_error() && reply.status != StatusCode::TOO_MANY_REQUESTS => {
                Err(Error::blocked(
                    "BadCredentials",
                    format!("Keystone refuses the login with {}: check the cloud's entry in clouds.yaml", reply.status),
                ))
            }
            None => Err(Error::unavailable(format!("Keystone answered a login with {}", reply.status))),
        }
    }

    fn endpoint(&self, token: &Token, service: Service) -> Result<Url> {
        let ((kind, version), config) = (service.catalog_entry(), &self.config);
        let listed = token.catalog.as_array().into_iter().flatten().filter(|it| it["type"] == kind);
        let listed = listed.flat_map(|it| it["endpoints"].as_array()).flatten().filter(|it| {
            it["interface"] == *config.interface && config.region.as_ref().is_none_or(|name| it["region_id"] == **name)
        });
        let listed: Vec<_> = listed.collect();
        let misconfigured = |problem: String| Error::blocked("BadCloudConfig", format!("{problem} in clouds.yaml"));
        let url = match (config.endpoint_overrides.get(kind), listed.first()) {
            (Some(url), _) => url.as_str(),
            (None, Some(first)) if listed.iter().all(|it| it["region_id"] == first["region_id"]) => {
                first["url"].as_str().unwrap_or_default()
            }
            (None, Some(_)) => return Err(misconfigured("the cloud has several regions: set region_name".to_owned())),
            (None, None) => {
                return Err(misconfigured(format!(
                    "the catalog has no such {service}: check region_name and interface"
                )));
            }
        };
        let url = Url::parse(url).ok().filter(Url::has_host);
        let mut url =
            url.ok_or_else(|| misconfigured(format!("{service} has no URL: set {kind}_endpoint_override")))?;
        if !url.path().split('/').any(|part| part == version || part == "v2") {
            url.path_segments_mut().expect("it has a host").pop_if_empty().push(version);
        }
        Ok(url)
    }

    /// The reply's JSON, or null. A read is repeated if it fails, and a write only if it was turned away unread.
    pub(super) async fn call(&self, call: Call<'_>) -> Result<Value> {
        let pauses =
            ExponentialBuilder::new().with_min_delay(Duration::from_millis(100)).with_jitter().with_max_times(3);
        let again = |error: &Error| error.reason == THROTTLED || error.is_transient() && call.method == Method::GET;
        (|| self.call_once(&call)).retry(pauses).when(again).await
    }

    async fn call_once(&self, call: &Call<'_>) -> Result<Value> {
        let _permit = self.permits[call.service as usize].acquire().await;
        let token = self.token(None).await?;
        let mut reply = self.send(call, &token).await?;
        if reply.status == StatusCode::UNAUTHORIZED {
            reply = self.send(call, &*self.token(Some(&token)).await?).await?;
        }
        match reply.status {
            status if status.is_success() => Ok(reply.body),
            StatusCode::TOO_MANY_REQUESTS => {
                Err(Error::new(Code::Unavailable, THROTTLED, format!("{} asks for fewer calls", call.service)))
            }
            status => Err(refusal(call.service, &call.method, status, &reply.body)),
        }
    }

    async fn send(&self, call: &Call<'_>, token: &Token) -> Result<Reply> {
        let mut url = self.endpoint(token, call.service)?;
        url.path_segments_mut().expect("it has a host").pop_if_empty().extend(call.path);
        let mut request = self.http.request(call.method.clone(), url).query(call.query);
        request = request.header("x-auth-token", &token.secret).header("accept", "application/json");
        if call.service == Service::Compute {
            request = request.header("openstack-api-version", NOVA_VERSION);
        }
        if call.revision != 0 {
            request = request.header("if-match", format!("revision_number={}", call.revision));
        }
        exchange(call.service, call.body.iter().fold(request, RequestBuilder::json)).await
    }

    /// None if the service says that it does not exist.
    pub(super) async fn unless_gone(&self, call: Call<'_>) -> Result<Option<Value>> {
        match self.call(call).await {
            Err(error) if error.code == Code::NotFound => Ok(None),
            reply => reply.map(Some),
        }
    }

    /// The items under `key` of every page.
    pub(super) async fn pages<T: DeserializeOwned>(&self, call: Call<'_>, key: &str) -> Result<Vec<T>> {
        let (mut items, mut marker, mut restarts, limit) = (Vec::new(), None::<String>, 0, PAGE.to_string());
        loop {
            let mut query = call.query.to_vec();
            query.push(("limit", &limit));
            query.extend(marker.as_deref().map(|id| ("marker", id)));
            let mut page = match self.call(Call { query: &query, ..call.service.get(call.path) }).await {
                // The last item of the page before was deleted.
                Err(error) if marker.is_some() && matches!(error.code, Code::NotFound | Code::InvalidArgument) => {
                    if restarts == 3 {
                        return Err(Error::unavailable(format!("the {key} change faster than they can be listed")));
                    }
                    (items, marker, restarts) = (Vec::new(), None, restarts + 1);
                    continue;
                }
                page => page?,
            };
            // The link itself is not followed: behind a proxy it often names the wrong host.
            let mut links = page[format!("{key}_links")].as_array().into_iter().flatten();
            let more = links.any(|it| it["rel"] == "next") || page["next"].is_string();
            marker = page[key].as_array().and_then(|it| it.last()?["id"].as_str()).filter(|_| more).map(str::to_owned);
            items.extend(part::<Vec<T>>(&mut page, key)?);
            if marker.is_none() {
                return Ok(items);
            }
        }
    }
}

const THROTTLED: &str = "Throttled";

/// A part of a reply. One that cannot be read leaves the outcome of a write unknown.
pub(super) fn part<T: DeserializeOwned>(reply: &mut Value, key: &str) -> Result<T> {
    let value = reply.get_mut(key).map(Value::take).unwrap_or_default();
    serde_json::from_value(value).map_err(|error| Error::unavailable(format!("cannot read the cloud's {key}: {error}")))
}

struct Reply {
    status: StatusCode,
    token: Option<String>,
    body: Value,
}

async fn exchange(service: Service, request: RequestBuilder) -> Result<Reply> {
    let silent = |error: reqwest::Error| {
        let cause = anyhow::Error::from(error.without_url());
        Error::unavailable(format!("{service} does not answer: {}", cause.root_cause()))
    };
    let response = request.send().await.map_err(silent)?;
    let token = response.headers().get("x-subject-token").and_then(|it| it.to_str().ok()).map(str::to_owned);
    let status = response.status();
    let body = serde_json::from_slice(&response.bytes().await.map_err(silent)?).unwrap_or_default();
    Ok(Reply { status, token, body })
}
