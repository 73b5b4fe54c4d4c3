//! The one place that decides who may make which call, in which project.

use std::sync::Arc;
use std::time::SystemTime;

use fairlead_proto::v1::{Project, Role, Token};
use fairlead_proto::{Code, Error, Kind, Result};
use fairlead_rpc::Caller;
use fairlead_store::View;
use http::HeaderMap;

use crate::routes::Route;
use crate::tokens;

const AGENT_PREFIX: &str = "fla_";
const ALL_PROJECTS: &str = "*";

/// What a request says about its sender.
#[derive(Clone)]
pub(crate) struct Claim {
    credential: Credential,
    /// Empty for the token's own.
    pub(crate) project: String,
}

#[derive(Clone)]
enum Credential {
    /// Only lbm can tell whether it is genuine.
    Agent(String),
    Digest(String),
}

impl Claim {
    pub(crate) fn read(headers: &HeaderMap) -> Result<Self> {
        let bearer = headers.get(http::header::AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
        let Some((_, secret)) = bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")) else {
            return Err(unauthenticated("NoToken", "send a token, as `authorization: Bearer TOKEN`"));
        };
        let credential = match secret.trim() {
            secret if secret.starts_with(AGENT_PREFIX) => Credential::Agent(secret.to_owned()),
            secret => Credential::Digest(tokens::digest(secret)),
        };
        let project = headers.get("fairlead-project").map(|name| String::from_utf8_lossy(name.as_bytes()).into_owned());
        Ok(Self { credential, project: project.unwrap_or_default() })
    }
}

/// Leave to make one call.
pub(crate) struct Grant {
    pub(crate) caller: Caller,
    /// None for an agent, and for the operator token of the secrets folder.
    pub(crate) token: Option<Arc<Token>>,
    pub(crate) project: Option<Arc<Project>>,
}

/// `operator` is the digest of the one token that is in no database.
pub(crate) fn decide(view: &View, operator: &str, claim: &Claim, route: &Route) -> Result<Grant> {
    let digest = match &claim.credential {
        Credential::Digest(digest) => digest,
        Credential::Agent(secret) if route.role == Role::Agent => {
            let caller = Caller { role: Role::Agent, token: Some(secret.clone()), ..Caller::service("") };
            return Ok(Grant { caller, token: None, project: None });
        }
        Credential::Agent(_) => return Err(Error::forbidden("an agent's credential is good for AgentService alone")),
    };
    // Digests are compared, so the time that this takes tells nothing about a secret.
    let token = if digest == operator { None } else { Some(live_token(view, digest)?) };
    let role = token.as_ref().map_or(Role::Operator, |token| tokens::role(&token.spec));
    check_role(role, route)?;

    let home = token.as_ref().map_or("", |token| token.project());
    let name = match claim.project.as_str() {
        "" => home,
        name if name != home && role != Role::Operator => {
            return Err(Error::forbidden(format!("the token is for project {home:?}, not {name:?}")));
        }
        ALL_PROJECTS => "",
        name => name,
    };
    let name = if route.is_global() { "" } else { name };
    let project = if name.is_empty() { None } else { Some(open_project(view, name, route)?) };
    let clouds = project.as_ref().map(|project| project.spec.clouds.clone()).unwrap_or_default();
    let max_resources = project.as_ref().map(|project| project.spec.max_resources).filter(|limit| *limit > 0);
    Ok(Grant { caller: Caller { role, clouds, max_resources, ..Caller::service(name) }, token, project })
}

fn live_token(view: &View, digest: &str) -> Result<Arc<Token>> {
    let token = tokens::find(view, digest);
    let token = token.ok_or_else(|| unauthenticated("BadToken", "the token is unknown, or has been revoked"))?;
    if tokens::expiry(&token.spec).is_some_and(|expiry| expiry <= SystemTime::now()) {
        return Err(unauthenticated("TokenExpired", &format!("token {:?} has expired", token.name())));
    }
    Ok(token)
}

fn check_role(role: Role, route: &Route) -> Result<()> {
    let problem = match route.role {
        Role::Unspecified | Role::Service => "is open to no client".to_owned(),
        Role::Agent => "takes an agent's credential".to_owned(),
        needed if role < needed => {
            format!("needs the role {}, and the token has {}", tokens::role_name(needed), tokens::role_name(role))
        }
        _ => return Ok(()),
    };
    Err(Error::forbidden(format!("{} {problem}", route.method.full_name())))
}

fn open_project(view: &View, name: &str, route: &Route) -> Result<Arc<Project>> {
    // Not NOT_FOUND, which a client would take to be about the resource that it named.
    let project = view.get::<Project>("", name);
    let project = project.ok_or_else(|| Error::blocked("NoProject", Error::not_found(Project::KIND, name)))?;
    if project.is_deleting() && route.writes() && route.method.name() != "Delete" {
        return Err(Error::blocked("BeingDeleted", format!("project {name:?} is being deleted")));
    }
    Ok(project)
}

fn unauthenticated(reason: &str, message: &str) -> Error {
    Error::new(Code::Unauthenticated, reason, message)
}
