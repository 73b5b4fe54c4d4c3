//! Turns OpenStack's answers into errors that say what to do, and that read the same each time.

use fairlead_proto::{Code, Error};
use reqwest::{Method, StatusCode};
use serde_json::Value;

use super::session::Service;

const MAX_MESSAGE: usize = 400;

pub(super) fn refusal(service: Service, method: &Method, status: StatusCode, body: &Value) -> Error {
    // Neutron's is {"NeutronError": {"type", "message"}}, and Nova's {"itemNotFound": {"message"}}.
    let (wrapper, fault) = body.as_object().and_then(|it| it.iter().next()).map_or(("", body), |(key, it)| (key, it));
    let kind = fault["type"].as_str().unwrap_or(wrapper);
    // A failed schema check goes on to quote the value, which may be user data.
    let said = fault["message"].as_str().and_then(|it| it.split(" Value: ").next()).unwrap_or(status.as_str());
    let said = said[..said.floor_char_boundary(MAX_MESSAGE)].trim().trim_end_matches('.');

    let (code, reason, advice) = match (status.as_u16(), kind) {
        (_, "OverQuota") | (413, _) => QUOTA,
        (403, _) if said.starts_with("Quota exceeded") => QUOTA,
        (_, "IpAddressGenerationFailure" | "ExternalIpAddressExhausted") => {
            (Code::ResourceExhausted, "Exhausted", "Free an address on that network, or add a subnet")
        }
        (403, _) if said.contains("rule:create_port:") || said.contains("rule:update_port:") => (
            Code::PermissionDenied,
            "Forbidden",
            "By default only a network's owner may set this on a port. Use a network of this OpenStack project, \
             or ask an admin to grant those rules in Neutron's policy",
        ),
        // Neutron also says HTTPNotFound of what exists but is hidden by its policy.
        (403, _) | (404, "HTTPNotFound") => {
            (Code::PermissionDenied, "Forbidden", "Ask an admin to give these credentials the project's member role")
        }
        (404, "ExternalGatewayForFloatingIPNotFound") => {
            (Code::FailedPrecondition, "NoRoute", "Join the subnet to a router whose gateway is on that network")
        }
        (404, _) if kind.ends_with("NotFound") || service == Service::Image => (Code::NotFound, "Missing", ""),
        (409, "IpAddressAlreadyAllocated" | "IpAddressInUse") => (Code::AlreadyExists, "AddressInUse", ""),
        (409, "SecurityGroupRuleExists" | "DuplicateSecurityGroupRuleInPost") => (Code::AlreadyExists, "Duplicate", ""),
        (409, _) if kind.contains("InUse") => (Code::FailedPrecondition, "InUse", ""),
        (409, _) => (Code::FailedPrecondition, "Conflict", ""),
        (412, _) => (Code::Aborted, "Stale", ""),
        (401, _) => (Code::FailedPrecondition, "BadCredentials", "Check the cloud's entry in clouds.yaml"),
        (400..=499, _) if !matches!(status.as_u16(), 404 | 408 | 429) => (Code::InvalidArgument, "Refused", ""),
        // A 404 that is not the service's own comes from a proxy, and proves nothing.
        _ => return Error::unavailable(format!("{service} answered a {method} with {status}")),
    };
    let advice = if advice.is_empty() { String::new() } else { format!(". {advice}") };
    Error::new(code, reason, format!("{service} says: {said}{advice}"))
}

const QUOTA: (Code, &str, &str) =
    (Code::ResourceExhausted, "OverQuota", "Delete what is unused, or ask an admin to raise the project's quota");

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn read(status: u16, body: Value) -> Error {
        refusal(Service::Network, &Method::GET, StatusCode::from_u16(status).unwrap(), &body)
    }

    #[test]
    fn only_the_services_own_404_means_gone() {
        let neutron = |kind| json!({"NeutronError": {"type": kind, "message": "no"}});
        assert_eq!(read(404, neutron("PortNotFound")).code, Code::NotFound);
        assert_eq!(read(404, json!({"itemNotFound": {"message": "no"}})).code, Code::NotFound);
        assert_eq!(read(404, neutron("HTTPNotFound")).code, Code::PermissionDenied);
        assert!(read(404, Value::Null).is_transient());
    }

    #[test]
    fn a_refused_value_is_not_repeated() {
        let message = "Invalid input for field/attribute user_data. Value: c2VjcmV0. It is too long";
        let error = read(400, json!({"badRequest": {"message": message}}));
        assert_eq!(error.message, "Neutron says: Invalid input for field/attribute user_data");
    }
}
