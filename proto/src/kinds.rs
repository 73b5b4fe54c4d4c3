//! Every kind as the descriptors tell of it, for code that serves all kinds alike: the CLI and the shim.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use prost::Message;
use prost_reflect::{FieldDescriptor, MessageDescriptor};

use crate::v1::{
    Condition, DeleteRequest, DeleteResponse, GetRequest, KindOptions, ListRequest, Metadata, WatchRequest,
};
use crate::{ApplyRequest, ApplyResponse, DESCRIPTORS, ListResponse, Streaming, Unary, WatchResponse};

pub static KINDS: LazyLock<Vec<KindInfo>> = LazyLock::new(|| {
    let public = DESCRIPTORS.all_messages().filter(|message| message.package_name() == "fairlead.v1");
    public.filter_map(KindInfo::of).collect()
});

#[derive(Debug)]
pub struct KindInfo {
    pub message: MessageDescriptor,
    pub options: KindOptions,
    /// False for kinds that only Fairlead makes.
    pub writable: bool,
    /// Apply, Get, List, Delete and Watch.
    paths: [String; 5],
}

impl KindInfo {
    fn of(message: MessageDescriptor) -> Option<Self> {
        let (option, options) = (DESCRIPTORS.get_extension_by_name("fairlead.v1.kind")?, message.options());
        let options = options.has_extension(&option).then(|| options.get_extension(&option))?;
        let service = DESCRIPTORS.get_service_by_name(&format!("{}Service", message.full_name()))?;
        Some(Self {
            options: options.as_message()?.transcode_to().ok()?,
            writable: service.methods().any(|method| method.name() == "Apply"),
            paths: ["Apply", "Get", "List", "Delete", "Watch"].map(|verb| format!("/{}/{verb}", service.full_name())),
            message,
        })
    }

    /// By its name, plural or short name, in any case.
    pub fn find(word: &str) -> Option<&'static Self> {
        KINDS.iter().find(|kind| kind.words().any(|it| it.eq_ignore_ascii_case(word)))
    }

    pub fn words(&self) -> impl Iterator<Item = &str> {
        [self.name(), &self.options.plural].into_iter().chain(self.options.short_names.iter().map(String::as_str))
    }

    pub fn name(&self) -> &str {
        self.message.name()
    }

    /// The message of `spec` or `status`.
    pub fn part(&self, name: &str) -> MessageDescriptor {
        let part = self.message.get_field_by_name(name).and_then(|field| field.kind().as_message().cloned());
        part.expect("every kind has a spec and a status")
    }

    /// The kind whose resources a field names: `pool` names an AddressPool, `firewalls` name Firewalls.
    pub fn named_by(field: &FieldDescriptor) -> Option<&'static Self> {
        let word = heck::AsUpperCamelCase(field.name().trim_end_matches('s')).to_string();
        let is_text = field.kind() == prost_reflect::Kind::String;
        KINDS.iter().find(|kind| is_text && kind.name().ends_with(&word))
    }

    /// The other kinds that its spec can name.
    pub fn needs(&self) -> BTreeSet<&'static str> {
        let (mut needs, mut open) = (BTreeSet::new(), vec![self.part("spec")]);
        while let Some(message) = open.pop() {
            for field in message.fields() {
                needs.extend(Self::named_by(&field).map(Self::name).filter(|name| *name != self.name()));
                open.extend(field.kind().as_message().cloned());
            }
        }
        needs
    }

    /// Greater than the rank of every kind that it needs: the order in which to create.
    pub fn rank(&self) -> usize {
        fn depth(kind: &KindInfo, budget: usize) -> usize {
            let needs = kind.needs().into_iter().filter(|_| budget > 0).filter_map(KindInfo::find);
            needs.map(|need| 1 + depth(need, budget - 1)).max().unwrap_or(0)
        }
        depth(self, KINDS.len())
    }

    pub fn apply(&'static self) -> Unary<ApplyRequest<AnyResource>, ApplyResponse<AnyResource>> {
        Unary::new(&self.paths[0])
    }

    pub fn get(&'static self) -> Unary<GetRequest, AnyResource> {
        Unary::new(&self.paths[1])
    }

    pub fn list(&'static self) -> Unary<ListRequest, ListResponse<AnyResource>> {
        Unary::new(&self.paths[2])
    }

    pub fn delete(&'static self) -> Unary<DeleteRequest, DeleteResponse> {
        Unary::new(&self.paths[3])
    }

    pub fn watch(&'static self) -> Streaming<WatchRequest, WatchResponse<AnyResource>> {
        Streaming::new(&self.paths[4])
    }
}

/// A resource of any kind, with its spec and status still encoded.
#[derive(Clone, PartialEq, Message)]
pub struct AnyResource {
    #[prost(message, required, tag = "1")]
    pub metadata: Metadata,
    #[prost(bytes = "vec", tag = "2")]
    pub spec: Vec<u8>,
    #[prost(bytes = "vec", tag = "3")]
    pub status: Vec<u8>,
}

#[derive(Clone, PartialEq, Message)]
struct AnyStatus {
    #[prost(message, repeated, tag = "1")]
    conditions: Vec<Condition>,
}

impl AnyResource {
    pub fn of<K: crate::Kind>(resource: &K) -> Self {
        let parts = resource.parts();
        Self {
            metadata: parts.metadata.clone(),
            spec: parts.spec.encode_to_vec(),
            status: parts.status.encode_to_vec(),
        }
    }

    pub fn typed<K: crate::Kind>(&self) -> crate::Result<K> {
        K::decode(self.encode_to_vec().as_slice()).map_err(crate::Error::internal)
    }

    pub fn conditions(&self) -> Vec<Condition> {
        AnyStatus::decode(self.status.as_slice()).map(|status| status.conditions).unwrap_or_default()
    }

    /// The condition of that type in any case, which may speak of an earlier generation.
    pub fn condition(&self, name: &str) -> Option<Condition> {
        self.conditions().into_iter().find(|condition| condition.r#type.eq_ignore_ascii_case(name))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kind_ranks_after_the_kinds_that_it_names() {
        let rank = |name| KindInfo::find(name).unwrap().rank();
        assert!(rank("network") < rank("lb") && rank("firewall") < rank("machines"));
        for kind in KINDS.iter() {
            assert!(kind.needs().iter().all(|need| rank(need) < kind.rank()), "{} is in a cycle", kind.name());
        }
    }

    #[test]
    fn no_word_names_two_kinds() {
        for kind in KINDS.iter() {
            assert!(kind.words().all(|word| KindInfo::find(word).unwrap().name() == kind.name()), "{}", kind.name());
        }
    }
}
