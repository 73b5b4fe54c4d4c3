//! The one error type. It crosses gRPC whole, and becomes a condition when a reconciler meets it.

use std::collections::HashMap;
use std::fmt::{self, Display};

pub use tonic::Code;
use tonic::Status;
use tonic_types::{ErrorDetails, StatusExt};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Debug, PartialEq)]
pub struct Error {
    pub code: Code,
    /// One stable word in UpperCamelCase, for programs.
    pub reason: String,
    /// The field at fault as a manifest spells it, such as `spec.listeners[0].port`. May be empty.
    pub field: String,
    pub message: String,
}

impl Error {
    pub fn new(code: Code, reason: &str, message: impl Display) -> Self {
        Self { code, reason: reason.to_owned(), field: String::new(), message: message.to_string() }
    }

    pub fn invalid(field: impl Display, message: impl Display) -> Self {
        Self::new(Code::InvalidArgument, "Invalid", message).at(field)
    }

    pub fn not_found(kind: &str, name: &str) -> Self {
        Self::new(Code::NotFound, "NotFound", format!("{kind} {name:?} does not exist"))
    }

    /// Something else must change first. The message names it.
    pub fn blocked(reason: &str, message: impl Display) -> Self {
        Self::new(Code::FailedPrecondition, reason, message)
    }

    /// Another party holds what was asked for. The message names it.
    pub fn conflict(reason: &str, message: impl Display) -> Self {
        Self::new(Code::AlreadyExists, reason, message)
    }

    pub fn forbidden(message: impl Display) -> Self {
        Self::new(Code::PermissionDenied, "Forbidden", message)
    }

    /// Worth trying again as it is. A write may have taken effect.
    pub fn unavailable(message: impl Display) -> Self {
        Self::new(Code::Unavailable, "Unavailable", message)
    }

    /// A fault of Fairlead's, never of the input.
    pub fn internal(message: impl Display) -> Self {
        Self::new(Code::Internal, "Internal", message)
    }

    pub fn at(mut self, field: impl Display) -> Self {
        self.field = field.to_string();
        self
    }

    /// Whether the error says nothing about the request, only that no answer came.
    pub fn is_transient(&self) -> bool {
        matches!(self.code, Code::Unavailable | Code::DeadlineExceeded)
    }
}

impl Display for Error {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.field.is_empty() {
            write!(out, "{}: ", self.field)?;
        }
        out.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

impl From<Error> for Status {
    fn from(mut error: Error) -> Self {
        // Messages quote input and travel in a header, and clients drop headers past 8 KiB.
        error.message.truncate(error.message.floor_char_boundary(800));
        error.field.truncate(error.field.floor_char_boundary(200));
        let mut details = ErrorDetails::with_error_info(&error.reason, "fairlead.dev", HashMap::new());
        if !error.field.is_empty() {
            details.add_bad_request_violation(&error.field, &error.message);
        }
        Status::with_error_details(error.code, error.to_string(), details)
    }
}

impl From<Status> for Error {
    fn from(status: Status) -> Self {
        let details = status.get_error_details();
        let Some(info) = details.error_info() else {
            // The status comes from the transport, not from a service.
            return match status.code() {
                Code::Unknown | Code::Cancelled | Code::Internal => Self::unavailable(status.message()),
                code => Self::new(code, &format!("{code:?}"), status.message()),
            };
        };
        match details.bad_request().and_then(|bad| bad.field_violations.first()) {
            Some(violation) => Self::new(status.code(), &info.reason, &violation.description).at(&violation.field),
            None => Self::new(status.code(), &info.reason, status.message()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_error_crosses_grpc_whole() {
        for error in [Error::invalid("spec.cidrs[0]", "not a CIDR"), Error::internal("a bug")] {
            assert_eq!(Error::from(Status::from(error.clone())), error);
        }
    }
}
