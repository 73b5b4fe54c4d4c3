//! The table of public calls, read from the descriptors. What it lacks is served to nobody.

use std::collections::HashMap;

use fairlead_proto::v1::Role;
use fairlead_proto::{Code, Error, Result};
use prost_reflect::{DescriptorPool, DynamicMessage, MessageDescriptor, MethodDescriptor, Value};

pub(crate) const PUBLIC_PACKAGE: &str = "fairlead.v1";

pub(crate) struct Route {
    /// `/package.Service/Method`
    pub(crate) path: String,
    pub(crate) method: MethodDescriptor,
    /// Unspecified admits nobody.
    pub(crate) role: Role,
    pub(crate) served_by: Vec<String>,
    /// The kind whose service this call belongs to.
    pub(crate) kind: Option<RoutedKind>,
}

pub(crate) struct RoutedKind {
    pub(crate) message: MessageDescriptor,
    pub(crate) plural: String,
    pub(crate) global: bool,
}

impl Route {
    fn of(method: MethodDescriptor) -> Self {
        let (pool, service) = (method.parent_pool(), method.parent_service());
        let role = option(pool, &method.options(), "role").and_then(|role| role.as_enum_number());
        let served_by = option(pool, &service.options(), "served_by");
        let served_by = served_by.as_ref().and_then(Value::as_list).unwrap_or_default();
        let kind = service.full_name().strip_suffix("Service").and_then(|kind| pool.get_message_by_name(kind));
        Self {
            path: format!("/{}/{}", service.full_name(), method.name()),
            role: role.and_then(|role| role.try_into().ok()).unwrap_or_default(),
            served_by: served_by.iter().filter_map(Value::as_str).map(str::to_owned).collect(),
            kind: kind.and_then(RoutedKind::of),
            method,
        }
    }

    /// Whether the call concerns the installation, and so no project.
    pub(crate) fn is_global(&self) -> bool {
        self.kind.as_ref().map_or(self.role == Role::Operator, |kind| kind.global)
    }

    /// Anything that is not known to be a read counts as a write.
    pub(crate) fn writes(&self) -> bool {
        self.role != Role::Viewer && !matches!(self.method.name(), "Get" | "List" | "Watch" | "Diagnose" | "Configure")
    }
}

impl RoutedKind {
    fn of(message: MessageDescriptor) -> Option<Self> {
        let options = option(message.parent_pool(), &message.options(), "kind")?;
        let options = options.as_message()?;
        let plural = options.get_field_by_name("plural")?.as_str()?.to_owned();
        Some(Self { plural, global: options.get_field_by_name("global")?.as_bool()?, message })
    }
}

fn option(pool: &DescriptorPool, options: &DynamicMessage, name: &str) -> Option<Value> {
    let extension = pool.get_extension_by_name(&format!("{PUBLIC_PACKAGE}.{name}"))?;
    options.has_extension(&extension).then(|| options.get_extension(&extension).into_owned())
}

pub(crate) struct Routes(HashMap<String, Route>);

impl Routes {
    pub(crate) fn read(pool: &DescriptorPool) -> Self {
        let public = pool.services().filter(|service| service.package_name() == PUBLIC_PACKAGE);
        let routes = public.flat_map(|service| service.methods().map(Route::of).collect::<Vec<_>>());
        Self(routes.map(|route| (route.path.clone(), route)).collect())
    }

    pub(crate) fn find(&self, path: &str) -> Result<&Route> {
        let unknown = || Error::new(Code::Unimplemented, "UnknownMethod", format!("there is no method {path}"));
        self.0.get(path).ok_or_else(unknown)
    }

    /// In the order of their paths.
    pub(crate) fn all(&self) -> Vec<&Route> {
        let mut routes: Vec<_> = self.0.values().collect();
        routes.sort_by_key(|route| &route.path);
        routes
    }
}
