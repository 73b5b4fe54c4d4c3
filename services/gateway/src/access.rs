//! The one place that decides who may make which call, in which project.

use std::borrow::Cow;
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
    Missing,
    Agent(String),
    Digest(String),
}

impl Claim {
    pub(crate) fn read(headers: &HeaderMap) -> Self {
        let bearer = headers.get(http::header::AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
        let credential = match bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|it| it.1.trim())
        {
            None => Credential::Missing,
            Some(secret) if secret.starts_with(AGENT_PREFIX) => Credential::Agent(secret.to_owned()),
            Some(secret) => Credential::Digest(tokens::digest(secret)),
        };
        let project = headers.get("fairlead-project").map(|name| String::from_utf8_lossy(name.as_bytes()).into_owned());
        Self { credential, project: project.unwrap_or_default() }
    }

    pub(crate) fn has_token(&self) -> bool {
        matches!(self.credential, Credential::Digest(_))
    }
}

pub(crate) enum Identity {
    /// Says that it is one. Only lbm can tell.
    Agent,
    /// Holds the operator token of the secrets folder, which is in no database.
    Installation,
    Token(Arc<Token>),
}

impl Identity {
    pub(crate) fn role(&self) -> Role {
        match self {
            Self::Agent => Role::Agent,
            Self::Installation => Role::Operator,
            Self::Token(token) => tokens::role(&token.spec),
        }
    }

    pub(crate) fn name(&self) -> Cow<'static, str> {
        match self {
            Self::Agent => "".into(),
            Self::Installation => "operator.token".into(),
            Self::Token(token) => [token.project(), "/", token.name()].concat().into(),
        }
    }

    pub(crate) fn expiry(&self) -> Option<SystemTime> {
        if let Self::Token(token) = self { tokens::expiry(&token.spec) } else { None }
    }
}

/// Leave to make one call.
pub(crate) struct Grant {
    pub(crate) identity: Identity,
    pub(crate) caller: Caller,
    pub(crate) project: Option<Arc<Project>>,
}

/// `operator` is the digest of the installation's own token.
pub(crate) fn identify(view: &View, operator: &str, claim: &Claim) -> Result<Identity> {
    match &claim.credential {
        Credential::Missing => Err(unauthenticated("NoToken", "send a token, as `authorization: Bearer TOKEN`")),
        Credential::Agent(_) => Ok(Identity::Agent),
        // Digests are compared, so the time that this takes tells nothing about a secret.
        Credential::Digest(digest) if digest == operator => Ok(Identity::Installation),
        Credential::Digest(digest) => live_token(view, digest).map(Identity::Token),
    }
}

pub(crate) fn decide(view: &View, operator: &str, claim: &Claim, route: &Route) -> Result<Grant> {
    let identity = identify(view, operator, claim)?;
    let role = identity.role();
    check_role(role, route)?;
    if let Credential::Agent(secret) = &claim.credential {
        let caller = Caller { role, token: Some(secret.clone()), ..Caller::service("") };
        return Ok(Grant { identity, caller, project: None });
    }

    let home = if let Identity::Token(token) = &identity { token.project() } else { "" };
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
    Ok(Grant { caller: Caller { role, clouds, max_resources, ..Caller::service(name) }, identity, project })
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
        Role::Agent if role == Role::Agent => return Ok(()),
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
    if project.is_deleting() && route.writes && route.method.name() != "Delete" {
        return Err(Error::blocked("BeingDeleted", format!("project {name:?} is being deleted")));
    }
    Ok(project)
}

fn unauthenticated(reason: &str, message: &str) -> Error {
    Error::new(Code::Unauthenticated, reason, message)
}

#[cfg(test)]
mod tests {
    use fairlead_proto::DESCRIPTORS;

    use super::*;
    use crate::routes::Routes;

    #[test]
    fn a_method_without_a_role_is_denied_even_to_the_operator() {
        let mut methods = DESCRIPTORS.services().flat_map(|service| Vec::from_iter(service.methods()));
        let route = Route::of(methods.find(|method| method.full_name().starts_with("fairlead.internal.")).unwrap());
        assert_eq!(route.role, Role::Unspecified);
        for credential in [Credential::Digest("operator".to_owned()), Credential::Agent("fla_x".to_owned())] {
            let refusal = decide(&View::default(), "operator", &Claim { credential, project: String::new() }, &route);
            assert_eq!(refusal.err().map(|error| error.code), Some(Code::PermissionDenied));
        }
    }

    #[test]
    fn every_public_method_has_a_role_a_service_and_a_path_of_its_own() {
        let mut endpoints = std::collections::HashSet::new();
        for route in Routes::read(&DESCRIPTORS).all() {
            assert!(route.role != Role::Unspecified && !route.served_by.is_empty(), "{}", route.path);
            assert!(
                endpoints.insert((route.endpoint.method.clone(), route.endpoint.template.clone())),
                "{}",
                route.path
            );
        }
    }
}
