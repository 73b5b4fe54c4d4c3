//! The kind `Token`. Secrets are long and random, so a plain SHA-256 is all that needs keeping.

use std::sync::Arc;
use std::time::SystemTime;

use fairlead_proto::v1::{IssueTokenRequest, IssueTokenResponse, Project, Role, Token, TokenSpec};
use fairlead_proto::{Conditions, Error, Kind, READY, Result, fields};
use fairlead_rpc::Caller;
use fairlead_rpc::secrets::random_word;
use fairlead_store::{Admission, Deletion, Key, Link, Next, Reconciler, Rules, Store, Stored, Task, Tx, View};

const ROLES: [(&str, Role); 4] =
    [("viewer", Role::Viewer), ("editor", Role::Editor), ("admin", Role::Admin), ("operator", Role::Operator)];
/// The end of the year 9999, which is where protobuf's timestamps end.
const LAST_SECOND: i64 = 253_402_300_799;

pub(crate) fn role(spec: &TokenSpec) -> Role {
    ROLES.iter().find(|(name, _)| *name == spec.role).map_or(Role::Unspecified, |(_, role)| *role)
}

pub(crate) fn role_name(role: Role) -> &'static str {
    let other = if role == Role::Agent { "agent" } else { "none" };
    ROLES.iter().find(|(_, known)| *known == role).map_or(other, |(name, _)| name)
}

pub(crate) fn expiry(spec: &TokenSpec) -> Option<SystemTime> {
    spec.expire_time.map(|time| time.try_into().unwrap_or(SystemTime::UNIX_EPOCH))
}

pub(crate) fn digest(secret: &str) -> String {
    let digest = ring::digest::digest(&ring::digest::SHA256, secret.as_bytes());
    let nibbles = digest.as_ref().iter().flat_map(|byte| [byte >> 4, byte & 15]);
    nibbles.map(|nibble| char::from(b"0123456789abcdef"[usize::from(nibble)])).collect()
}

fn topic(digest: &str) -> Key {
    Key::topic("Digest", "", digest)
}

pub(crate) fn find(view: &View, digest: &str) -> Option<Arc<Token>> {
    let token = view.linked::<Token>(&topic(digest)).next()?;
    view.get(token.project(), token.name())
}

/// Why the token opens nothing.
fn obstacle(token: &Token) -> Option<Error> {
    if token.status.digest.is_empty() {
        let remedy = format!("it has no secret: run `fairlead token rotate {}`", token.name());
        return Some(Error::blocked("NoSecret", remedy));
    }
    let expired = expiry(&token.spec).is_some_and(|expiry| expiry <= SystemTime::now());
    expired.then(|| Error::blocked("Expired", "it has expired"))
}

pub(crate) struct Tokens;

impl Stored for Tokens {
    type Kind = Token;

    fn links(token: &Token) -> Vec<Link> {
        let digest = &token.status.digest;
        Vec::from_iter((!digest.is_empty()).then(|| Link::follows(topic(digest))))
    }
}

impl Rules for Tokens {
    fn admit(tx: &mut Tx<'_>, admission: &mut Admission<'_, Token>, new: &mut Token) -> Result<()> {
        tx.view().usable::<Project>("", new.project())?;
        fields::choice("spec.role", &mut new.spec.role, &ROLES.map(|(name, _)| name))?;
        if new.spec.role.is_empty() {
            role_name(Role::Viewer).clone_into(&mut new.spec.role);
        }
        if let Some(time) = new.spec.expire_time
            && !((0..=LAST_SECOND).contains(&time.seconds) && (0..1_000_000_000).contains(&time.nanos))
        {
            return Err(Error::invalid("spec.expireTime", "is not between the years 1970 and 9999"));
        }
        if admission.old.into_iter().chain([&*new]).any(|token| role(&token.spec) > admission.caller.role) {
            return Err(Error::forbidden("only an operator may make or change an operator's token").at("spec.role"));
        }
        Ok(())
    }

    fn delete(_: &mut Tx<'_>, _: &Token) -> Result<Deletion> {
        Ok(Deletion::Immediate)
    }
}

impl Reconciler for Tokens {
    type Kind = Token;

    async fn reconcile(&self, task: &Task<Token>) -> Result<Next> {
        task.report_ready(obstacle(&task.resource)).await?;
        let left = expiry(&task.resource.spec).and_then(|expiry| expiry.duration_since(SystemTime::now()).ok());
        Ok(left.map_or(Next::Done, Next::After))
    }

    async fn clean_up(&self, _: &Task<Token>) -> Result<Next> {
        Ok(Next::Done)
    }
}

pub(crate) async fn issue(store: Store, caller: Caller, request: IssueTokenRequest) -> Result<IssueTokenResponse> {
    let key = Key::named::<Token>(&caller, "name", &request.name)?;
    let secret = format!("flt_{}", random_word(43));
    let digest = digest(&secret);
    let write = move |tx: &mut Tx<'_>| {
        let old = tx.get::<Token>(key.project(), key.name());
        if old.as_ref().is_some_and(|old| !old.status.digest.is_empty()) && !request.replace {
            let message = format!("token {:?} exists: rotate it, or choose another name", key.name());
            return Err(Error::conflict("TokenExists", message));
        }
        let mut wanted = match (old, &request.spec) {
            (Some(old), _) => Token::clone(&old),
            (None, Some(_)) => Token::new(key.name(), TokenSpec::default()),
            (None, None) => return Err(Error::not_found(Token::KIND, key.name())),
        };
        wanted.spec = request.spec.clone().unwrap_or(wanted.spec);
        let mut token = tx.apply::<Tokens>(&caller, wanted, false)?.resource;
        token.status.digest.clone_from(&digest);
        token.status.report(READY, token.metadata.generation, obstacle(&token).as_ref());
        Ok(Token::clone(&tx.put(token)))
    };
    Ok(IssueTokenResponse { resource: Some(store.write(write).await?), secret })
}
