//! The audit log: a line of JSON on standard output for each write and each denial.
//!
//! Of a request it takes the names alone, so no secret in a spec can reach it. Lines are written in
//! batches, and while they cannot be written, writes are refused.

use std::borrow::Cow;
use std::io::Write;
use std::net::SocketAddr;
use std::sync::{Condvar, Mutex, MutexGuard};
use std::time::{Duration, SystemTime};

use fairlead_proto::{Code, Error, Result};
use fairlead_rpc::telemetry::metrics::code_name;
use fairlead_rpc::telemetry::trace::Cause;
use prost::encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field};
use prost_reflect::MessageDescriptor;
use serde::Serialize;

use crate::access::{Grant, Identity};
use crate::frames::Framed;
use crate::routes::Route;
use crate::tokens;

const BATCH: Duration = Duration::from_millis(20);
const MAX_BACKLOG: usize = 16 << 20;
/// No valid request has more, or longer ones.
const MAX_NAMES: usize = 1000;
const MAX_NAME: usize = 253;

#[derive(Default)]
pub(crate) struct Audit {
    unwritten: Mutex<Vec<u8>>,
    added: Condvar,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Line<'a> {
    audit: &'a str,
    time: String,
    project: &'a str,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    names: Vec<Cow<'a, str>>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    validate_only: bool,
    token: Cow<'a, str>,
    role: &'a str,
    peer: Option<SocketAddr>,
    code: &'a str,
    #[serde(skip_serializing_if = "str::is_empty")]
    reason: &'a str,
    #[serde(skip_serializing_if = "str::is_empty")]
    traceparent: &'a str,
}

impl Audit {
    fn unwritten(&self) -> MutexGuard<'_, Vec<u8>> {
        self.unwritten.lock().expect("appending does not panic")
    }

    /// Blocks for ever.
    pub(crate) fn keep_writing(&self) {
        loop {
            drop(self.added.wait_while(self.unwritten(), |lines| lines.is_empty()));
            std::thread::sleep(BATCH);
            if let Err(error) = self.flush() {
                tracing::error!(%error, "cannot write the audit log");
                std::thread::sleep(Duration::from_secs(1));
            }
        }
    }

    pub(crate) fn flush(&self) -> std::io::Result<()> {
        let mut out = std::io::stdout().lock();
        let lines = std::mem::take(&mut *self.unwritten());
        out.write_all(&lines).inspect_err(|_| drop(self.unwritten().splice(..0, lines.iter().copied())))
    }

    fn add(&self, route: &Route, identity: Option<&Identity>, peer: Option<SocketAddr>, what: What<'_>) {
        let (names, validate_only) = what.request.map(|it| route.subject.read(it.message())).unwrap_or_default();
        let cause = Cause::current();
        let line = Line {
            audit: route.name(),
            time: humantime::format_rfc3339_millis(SystemTime::now()).to_string(),
            project: &what.project[..what.project.floor_char_boundary(MAX_NAME)],
            names,
            validate_only,
            token: identity.map(Identity::name).unwrap_or_default(),
            role: identity.map_or("", |identity| tokens::role_name(identity.role())),
            peer,
            code: code_name(what.code),
            reason: what.reason,
            traceparent: cause.as_str(),
        };
        let mut text = Vec::with_capacity(320);
        serde_json::to_writer(&mut text, &line).expect("a line is plain data");
        text.push(b'\n');
        let mut unwritten = self.unwritten();
        if unwritten.is_empty() {
            self.added.notify_one();
        }
        unwritten.append(&mut text);
    }

    fn has_room(&self) -> bool {
        self.unwritten().len() < MAX_BACKLOG
    }

    pub(crate) fn denied(
        &self,
        route: &Route,
        identity: Option<&Identity>,
        peer: Option<SocketAddr>,
        project: &str,
        error: &Error,
    ) {
        if self.has_room() {
            self.add(route, identity, peer, What { project, request: None, code: error.code, reason: &error.reason });
        }
    }

    pub(crate) fn begin<'a>(
        &'a self,
        route: &'a Route,
        grant: &'a Grant,
        peer: Option<SocketAddr>,
        request: Framed,
    ) -> Result<Entry<'a>> {
        if !self.has_room() {
            return Err(Error::new(Code::Unavailable, "AuditBlocked", "the gateway cannot write its audit log"));
        }
        Ok(Entry { audit: self, route, grant, peer, request, code: Code::Cancelled, reason: String::new() })
    }
}

struct What<'a> {
    project: &'a str,
    request: Option<&'a Framed>,
    code: Code,
    reason: &'a str,
}

/// A write under way. It is logged when dropped, so also when its client leaves or its time runs out.
pub(crate) struct Entry<'a> {
    audit: &'a Audit,
    route: &'a Route,
    grant: &'a Grant,
    peer: Option<SocketAddr>,
    request: Framed,
    code: Code,
    reason: String,
}

impl Entry<'_> {
    pub(crate) fn end(mut self, error: Option<&Error>) {
        (self.code, self.reason) = error.map_or((Code::Ok, String::new()), |error| (error.code, error.reason.clone()));
    }
}

impl Drop for Entry<'_> {
    fn drop(&mut self) {
        let Self { grant, request, code, reason, .. } = &*self;
        let what = What { project: &grant.caller.project, request: Some(request), code: *code, reason };
        self.audit.add(self.route, Some(&grant.identity), self.peer, what);
    }
}

/// Where a request names what it acts on.
pub(crate) struct Subject {
    /// How often to follow field 1 to reach a name: once in a Delete, three times in an Apply.
    depth: Option<usize>,
    validate_only: Option<u32>,
}

impl Subject {
    pub(crate) fn of(request: &MessageDescriptor) -> Self {
        let firsts = std::iter::successors(request.get_field(1), |field| field.kind().as_message()?.get_field(1));
        let depth = firsts.take(4).position(|field| matches!(field.name(), "name" | "machine"));
        Self { depth, validate_only: request.get_field_by_name("validate_only").map(|field| field.number()) }
    }

    fn read<'a>(&self, request: &'a [u8]) -> (Vec<Cow<'a, str>>, bool) {
        let mut level = vec![request];
        for _ in 0..=self.depth.unwrap_or_default() {
            let firsts = level.iter().flat_map(|message| fields(message)).filter(|(number, ..)| *number == 1);
            level = firsts.map(|(.., bytes)| bytes).collect();
        }
        // Of a field that comes twice the last counts, so if any are left out, it is the first.
        let names = level.iter().skip(level.len().saturating_sub(MAX_NAMES)).filter(|_| self.depth.is_some());
        let names = names.map(|name| String::from_utf8_lossy(&name[..name.len().min(MAX_NAME)]));
        let dry_run = fields(request).filter(|(number, ..)| Some(*number) == self.validate_only).last();
        (names.collect(), dry_run.is_some_and(|(_, value, _)| value != 0))
    }
}

/// Each field's number with its integer or its bytes, as far as the message is well-formed.
fn fields(mut message: &[u8]) -> impl Iterator<Item = (u32, u64, &[u8])> {
    std::iter::from_fn(move || match decode_key(&mut message).ok()? {
        (number, WireType::Varint) => Some((number, decode_varint(&mut message).ok()?, &[][..])),
        (number, WireType::LengthDelimited) => {
            let length = decode_varint(&mut message).ok()?.try_into().ok()?;
            Some((number, 0, message.split_off(..length)?))
        }
        (number, other) => {
            skip_field(other, number, &mut message, DecodeContext::default()).ok().map(|()| (number, 0, &[][..]))
        }
    })
}

#[cfg(test)]
mod tests {
    use fairlead_proto::v1::{Network, NetworkSpec, RenewRequest};
    use fairlead_proto::{ApplyRequest, DESCRIPTORS};
    use prost::Message;

    use super::Subject;

    fn read(message: &str, request: &[u8]) -> (Vec<String>, bool) {
        let subject = Subject::of(&DESCRIPTORS.get_message_by_name(&format!("fairlead.v1.{message}")).unwrap());
        let (names, dry_run) = subject.read(request);
        (names.into_iter().map(String::from).collect(), dry_run)
    }

    #[test]
    fn names_are_taken_from_a_request_and_secrets_are_not() {
        let apply = ApplyRequest { resource: Network::new("web", NetworkSpec::default()), validate_only: true };
        assert_eq!(read("ApplyNetworkRequest", &apply.encode_to_vec()), (vec!["web".to_owned()], true));
        assert_eq!(read("RenewRequest", &RenewRequest { secret: "hush".into() }.encode_to_vec()), (vec![], false));
        assert_eq!(read("DeleteRequest", &[0x0a, 0x7f, b'x']), (vec![], false));
    }
}
