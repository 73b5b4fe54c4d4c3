//! The table of public calls, read from the descriptors. What it lacks is served to nobody.

use fairlead_proto::v1::Role;
use fairlead_proto::{Code, Error, KINDS, KindInfo, Result, descriptors};
use prost_reflect::{DescriptorPool, MethodDescriptor, Value};

use crate::audit::Subject;
use crate::rest::Endpoint;

pub(crate) const PUBLIC_PACKAGE: &str = "fairlead.v1";

pub(crate) struct Route {
    /// `/package.Service/Method`
    pub(crate) path: String,
    pub(crate) uri: http::Uri,
    pub(crate) method: MethodDescriptor,
    /// Unspecified admits nobody.
    pub(crate) role: Role,
    pub(crate) served_by: Vec<String>,
    /// The kind whose service this call belongs to.
    pub(crate) kind: Option<&'static KindInfo>,
    pub(crate) streams: bool,
    /// Anything that is not known to be a read counts as a write.
    pub(crate) writes: bool,
    pub(crate) subject: Subject,
    pub(crate) endpoint: Endpoint,
}

impl Route {
    pub(crate) fn of(method: MethodDescriptor) -> Self {
        let (pool, service) = (method.parent_pool(), method.parent_service());
        let role = descriptors::role(&method);
        let served_by = descriptors::option(pool, &service.options(), "served_by");
        let served_by = served_by.as_ref().and_then(Value::as_list).unwrap_or_default();
        let kind = KINDS.iter().find(|kind| service.name().strip_suffix("Service") == Some(kind.name()));
        let (path, streams) = (format!("/{}/{}", service.full_name(), method.name()), method.is_server_streaming());
        Self {
            uri: path.parse().expect("protobuf names are plain words"),
            path,
            role,
            served_by: served_by.iter().filter_map(Value::as_str).map(str::to_owned).collect(),
            kind,
            streams,
            writes: role != Role::Viewer && !streams && !matches!(method.name(), "Get" | "List" | "Diagnose"),
            subject: Subject::of(&method.input()),
            endpoint: Endpoint::of(&method, kind),
            method,
        }
    }

    /// `package.Service/Method`
    pub(crate) fn name(&self) -> &str {
        &self.path[1..]
    }

    /// Whether the call concerns the installation, and so no project.
    pub(crate) fn is_global(&self) -> bool {
        self.kind.map_or(self.role == Role::Operator, |kind| kind.options.global)
    }
}

/// In the order of their paths.
pub(crate) struct Routes(Vec<Route>);

impl Routes {
    pub(crate) fn read(pool: &DescriptorPool) -> Self {
        let public = pool.services().filter(|service| service.package_name() == PUBLIC_PACKAGE);
        let mut routes: Vec<_> = public.flat_map(|service| Vec::from_iter(service.methods().map(Route::of))).collect();
        routes.sort_by(|a, b| a.path.cmp(&b.path));
        Self(routes)
    }

    pub(crate) fn find(&self, path: &str) -> Result<&Route> {
        let unknown = |_| Error::new(Code::Unimplemented, "UnknownMethod", format!("there is no method {path}"));
        Ok(&self.0[self.0.binary_search_by_key(&path, |route| &route.path).map_err(unknown)?])
    }

    pub(crate) fn all(&self) -> impl Iterator<Item = &Route> {
        self.0.iter()
    }
}
