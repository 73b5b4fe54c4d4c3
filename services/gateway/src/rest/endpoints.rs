//! Where each RPC is in REST. The router and the OpenAPI document both read it here.

use fairlead_proto::KindInfo;
use heck::{AsLowerCamelCase, AsSnakeCase};
use http::Method;
use prost_reflect::MethodDescriptor;

pub(crate) struct Endpoint {
    pub(crate) method: Method,
    /// With `{project}` and `{name}` standing for whole segments.
    pub(crate) template: String,
    pub(crate) content: Content,
}

/// What the body is. All other fields of the request are in the query.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Content {
    Nothing,
    Resource,
    Request,
}

impl Endpoint {
    pub(crate) fn of(rpc: &MethodDescriptor, kind: Option<&KindInfo>) -> Self {
        let collection = match kind {
            Some(kind) if kind.options.global => format!("/v1/{}", kind.options.plural),
            Some(kind) => format!("/v1/projects/{{project}}/{}", kind.options.plural),
            None => format!("/v1/{}", AsSnakeCase(rpc.parent_service().name().trim_end_matches("Service"))),
        };
        let named = format!("{collection}/{{name}}");
        let (method, template, content) = match (kind, rpc.name()) {
            (Some(_), "Apply") => (Method::PUT, named, Content::Resource),
            (Some(_), "Get") => (Method::GET, named, Content::Nothing),
            (Some(_), "Delete") => (Method::DELETE, named, Content::Nothing),
            (Some(_), "List") => (Method::GET, collection, Content::Nothing),
            (Some(_), "Watch") => (Method::GET, format!("{collection}:watch"), Content::Nothing),
            (_, verb) => (Method::POST, format!("{collection}:{}", AsLowerCamelCase(verb)), Content::Request),
        };
        Self { method, template, content }
    }

    /// The path's variables, if it is this endpoint's. Segments are decoded, and so may hold a slash.
    pub(crate) fn matches<'a>(&self, segments: &'a [impl AsRef<str>]) -> Option<Variables<'a>> {
        let (mut variables, mut parts) = (Variables::default(), self.template.split('/'));
        for segment in segments.iter().map(AsRef::as_ref) {
            match parts.next()? {
                "{project}" if !segment.is_empty() => variables.project = Some(segment),
                "{name}" if !segment.is_empty() => variables.name = Some(segment),
                part if part == segment => {}
                _ => return None,
            }
        }
        parts.next().is_none().then_some(variables)
    }
}

#[derive(Default)]
pub(crate) struct Variables<'a> {
    pub(crate) project: Option<&'a str>,
    pub(crate) name: Option<&'a str>,
}
