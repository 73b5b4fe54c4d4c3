//! The shape that every kind shares. `v1::Network` is `Resource<NetworkSpec>`, and so on.

use std::fmt::Debug;

use prost::Message;

use crate::v1::{Condition, Metadata, Outcome, WatchEvent};
use crate::{Conditions, READY};

/// Owners that start with this are Fairlead's own services. No client may write what they own.
pub const SERVICE_OWNER: &str = "fairlead:";

#[derive(Clone, PartialEq, Message)]
pub struct Resource<S: Spec> {
    #[prost(message, required, tag = "1")]
    pub metadata: Metadata,
    #[prost(message, required, tag = "2")]
    pub spec: S,
    #[prost(message, required, tag = "3")]
    pub status: S::Status,
}

impl<S: Spec> Resource<S> {
    pub fn new(name: impl Into<String>, spec: S) -> Self {
        Self { metadata: Metadata { name: name.into(), ..Metadata::default() }, spec, status: S::Status::default() }
    }

    pub fn owned_by(mut self, owner: impl Into<String>) -> Self {
        self.metadata.owner = owner.into();
        self
    }

    pub fn in_project(mut self, project: impl Into<String>) -> Self {
        self.metadata.project = project.into();
        self
    }

    pub fn labelled(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.metadata.labels.insert(key.into(), value.into());
        self
    }
}

/// Implemented by the build script for each message with the `kind` option.
pub trait Spec: Message + Default + Debug + Clone + PartialEq + 'static {
    type Status: Conditions + Message + Default + Debug + Clone + PartialEq;
    const KIND: &'static str;
    const GLOBAL: bool;
    const PATHS: Paths;
}

/// Where a kind's five calls are served.
pub struct Paths {
    pub apply: &'static str,
    pub get: &'static str,
    pub list: &'static str,
    pub delete: &'static str,
    pub watch: &'static str,
}

/// Any `Resource`, so that generic code is called as `get::<Network>`.
pub trait Kind: Message + Default + Debug + Clone + PartialEq + 'static {
    type Spec: Spec;
    const KIND: &'static str = Self::Spec::KIND;

    fn parts(&self) -> &Resource<Self::Spec>;
    fn parts_mut(&mut self) -> &mut Resource<Self::Spec>;

    fn metadata(&self) -> &Metadata {
        &self.parts().metadata
    }

    fn name(&self) -> &str {
        &self.metadata().name
    }

    fn project(&self) -> &str {
        &self.metadata().project
    }

    fn is_deleting(&self) -> bool {
        self.metadata().delete_time.is_some()
    }

    /// The condition as last written, which may speak of an earlier generation.
    fn condition(&self, name: &str) -> Option<&Condition> {
        self.parts().status.condition(name)
    }

    /// Whether the condition is true of the present spec.
    fn is(&self, name: &str) -> bool {
        self.condition(name).is_some_and(|it| it.is_true() && it.observed_generation >= self.metadata().generation)
    }

    fn is_ready(&self) -> bool {
        self.is(READY)
    }
}

impl<S: Spec> Kind for Resource<S> {
    type Spec = S;

    fn parts(&self) -> &Self {
        self
    }

    fn parts_mut(&mut self) -> &mut Self {
        self
    }
}

#[derive(Clone, PartialEq, Message)]
pub struct ApplyRequest<K: Message + Default + Debug> {
    #[prost(message, required, tag = "1")]
    pub resource: K,
    #[prost(bool, tag = "2")]
    pub validate_only: bool,
}

#[derive(Clone, PartialEq, Message)]
pub struct ApplyResponse<K: Message + Default + Debug> {
    #[prost(message, required, tag = "1")]
    pub resource: K,
    #[prost(enumeration = "Outcome", tag = "2")]
    pub outcome: i32,
    /// What the service decided and why, for people.
    #[prost(string, repeated, tag = "3")]
    pub notes: Vec<String>,
}

#[derive(Clone, PartialEq, Message)]
pub struct ListResponse<K: Message + Default + Debug> {
    #[prost(message, repeated, tag = "1")]
    pub items: Vec<K>,
    /// Empty on the last page.
    #[prost(string, tag = "2")]
    pub next_page_token: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct WatchResponse<K: Message + Default + Debug> {
    #[prost(enumeration = "WatchEvent", tag = "1")]
    pub event: i32,
    /// None with the synced mark.
    #[prost(message, optional, tag = "2")]
    pub resource: Option<K>,
}

#[cfg(test)]
mod tests {
    use prost_reflect::MessageDescriptor;

    use crate::DESCRIPTORS;

    fn layout(message: &MessageDescriptor) -> Vec<String> {
        message.fields().map(|field| format!("{} {}", field.number(), field.name())).collect()
    }

    #[test]
    fn every_kind_has_the_wire_layout_of_the_generic_types() {
        let option = DESCRIPTORS.get_extension_by_name("fairlead.v1.kind").unwrap();
        let kinds: Vec<_> = DESCRIPTORS.all_messages().filter(|it| it.options().has_extension(&option)).collect();
        assert!(!kinds.is_empty());
        for kind in kinds {
            assert_eq!(layout(&kind), ["1 metadata", "2 spec", "3 status"], "{}", kind.name());
            for (verb, part, fields) in [
                ("Apply", "Request", &["1 resource", "2 validate_only"][..]),
                ("Apply", "Response", &["1 resource", "2 outcome", "3 notes"]),
                ("List", "Response", &["1 items", "2 next_page_token"]),
                ("Watch", "Response", &["1 event", "2 resource"]),
            ] {
                let name = format!("{}.{verb}{}{part}", kind.package_name(), kind.name());
                if let Some(message) = DESCRIPTORS.get_message_by_name(&name) {
                    assert_eq!(layout(&message), fields, "{name}");
                }
            }
        }
    }
}
