//! Who is calling. The gateway checks a token and tells the services in headers, which they can
//! trust because only holders of a service certificate reach them.

use fairlead_proto::v1::Role;
use fairlead_proto::{Code, Error, Result, fields};
use http::{HeaderMap, HeaderName, HeaderValue};

pub(crate) const PROJECT: HeaderName = HeaderName::from_static("fairlead-project");
const ROLE: HeaderName = HeaderName::from_static("fairlead-role");
const CLOUDS: HeaderName = HeaderName::from_static("fairlead-clouds");
const MAX_RESOURCES: HeaderName = HeaderName::from_static("fairlead-max-resources");

#[derive(Clone, Debug)]
pub struct Caller {
    /// Empty when a service or an operator speaks of all projects.
    pub project: String,
    pub role: Role,
    /// The clouds granted to the project, its default first.
    pub clouds: Vec<String>,
    /// How many of each kind the project may hold, if it has a limit of its own.
    pub max_resources: Option<u32>,
    /// The bearer token, where the gateway left it for the service to check. Agents' only.
    pub token: Option<String>,
}

impl Caller {
    pub fn service(project: &str) -> Self {
        Self { project: project.to_owned(), role: Role::Service, clouds: Vec::new(), max_resources: None, token: None }
    }

    /// A call without a role did not pass the gateway, so it is a service's.
    pub fn from_headers(headers: &HeaderMap) -> Self {
        let text = |name| headers.get(name).and_then(|value: &HeaderValue| value.to_str().ok());
        Self {
            project: text(PROJECT).unwrap_or_default().to_owned(),
            role: text(ROLE).map_or(Role::Service, |role| Role::from_str_name(role).unwrap_or_default()),
            clouds: text(CLOUDS).unwrap_or_default().split_terminator(',').map(str::to_owned).collect(),
            max_resources: text(MAX_RESOURCES).and_then(|limit| limit.parse().ok()),
            token: text(http::header::AUTHORIZATION).and_then(|it| it.strip_prefix("Bearer ")).map(str::to_owned),
        }
    }

    /// Overwrites whatever a client sent under the same names.
    pub fn write_headers(&self, headers: &mut HeaderMap) -> Result<()> {
        headers.insert(PROJECT, HeaderValue::from_str(&self.project).map_err(Error::internal)?);
        headers.insert(ROLE, HeaderValue::from_static(self.role.as_str_name()));
        headers.insert(CLOUDS, HeaderValue::from_str(&self.clouds.join(",")).map_err(Error::internal)?);
        match self.max_resources {
            Some(limit) => headers.insert(MAX_RESOURCES, limit.into()),
            None => headers.remove(MAX_RESOURCES),
        };
        Ok(())
    }

    /// The project of a call that needs exactly one.
    pub fn one_project(&self) -> Result<&str> {
        if self.project.is_empty() {
            return Err(Error::new(
                Code::InvalidArgument,
                "NoProject",
                "name a project in the fairlead-project header",
            ));
        }
        Ok(&self.project)
    }

    /// Fills in a `spec.cloud`: what it was, else the project's default. It must be granted, and never changes.
    pub fn settle_cloud(&self, cloud: &mut String, old: Option<&str>) -> Result<()> {
        if let Some(old) = old {
            if cloud.is_empty() {
                old.clone_into(cloud);
            }
            return fields::immutable("spec.cloud", old, cloud);
        }
        if cloud.is_empty() {
            let none = || Error::invalid("spec.cloud", format!("project {:?} has been granted no cloud", self.project));
            cloud.clone_from(self.clouds.first().ok_or_else(none)?);
        }
        if self.role != Role::Service && !self.clouds.contains(cloud) {
            let message = format!("project {:?} may use {:?}, but not {cloud:?}", self.project, self.clouds);
            return Err(Error::forbidden(message).at("spec.cloud"));
        }
        Ok(())
    }
}
