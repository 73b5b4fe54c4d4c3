//! Reads the values that specs hold as text, with errors that name the field.

use std::fmt::{Debug, Display};
use std::net::IpAddr;
use std::ops::RangeInclusive;

use ipnet::IpNet;

use crate::{Error, Result};

/// A resource's name: a DNS subdomain, as in Kubernetes.
pub fn name(field: impl Display, text: &str) -> Result<()> {
    let edge = |byte: &u8| byte.is_ascii_lowercase() || byte.is_ascii_digit();
    let bytes = text.as_bytes();
    let valid = bytes.len() <= 253
        && bytes.first().is_some_and(edge)
        && bytes.last().is_some_and(edge)
        && bytes.iter().all(|byte| edge(byte) || b"-.".contains(byte));
    match text {
        _ if valid => Ok(()),
        "" => Err(Error::invalid(field, "is required")),
        _ => Err(Error::invalid(
            field,
            format!(
                "{text:?} is not a name: use at most 253 lower-case letters, digits, '-' and '.', with a letter or digit at each end"
            ),
        )),
    }
}

pub fn address(field: impl Display, text: &str) -> Result<IpAddr> {
    text.trim().parse().map_err(|_| Error::invalid(field, format!("{text:?} is not an IP address")))
}

/// A CIDR, or one address. Host bits are ambiguous (the network, or that host?) and so refused.
pub fn cidr(field: impl Display, text: &str) -> Result<IpNet> {
    let trimmed = text.trim();
    let Ok(cidr) = trimmed.parse::<IpNet>().or_else(|_| trimmed.parse::<IpAddr>().map(IpNet::from)) else {
        return Err(Error::invalid(field, format!("{text:?} is not a CIDR, such as 192.0.2.0/24 or 2001:db8::/32")));
    };
    if cidr != cidr.trunc() {
        let (network, host) = (cidr.trunc(), IpNet::from(cidr.addr()));
        return Err(Error::invalid(field, format!("{text:?} has host bits set: write {network} or {host}")));
    }
    Ok(cidr)
}

/// Reads a list of CIDRs, and rewrites each in its one canonical spelling.
pub fn cidrs(field: impl Display, texts: &mut [String]) -> Result<Vec<IpNet>> {
    let read = |(index, text): (usize, &mut String)| {
        cidr(format_args!("{field}[{index}]"), text).inspect(|cidr| *text = cidr.to_string())
    };
    texts.iter_mut().enumerate().map(read).collect()
}

pub fn port(field: impl Display, number: u32) -> Result<u16> {
    within(field, number, 1..=65535).map(|port| port as u16)
}

pub fn within(field: impl Display, number: u32, range: RangeInclusive<u32>) -> Result<u32> {
    if !range.contains(&number) {
        return Err(Error::invalid(field, format!("{number} is not between {} and {}", range.start(), range.end())));
    }
    Ok(number)
}

/// Rewrites `text` as the choice that it matches in any case. Empty stays empty.
pub fn choice(field: impl Display, text: &mut String, choices: &[&str]) -> Result<()> {
    match choices.iter().find(|choice| choice.eq_ignore_ascii_case(text.trim())) {
        Some(choice) => (*choice).clone_into(text),
        None if text.is_empty() => {}
        None => return Err(Error::invalid(field, format!("{text:?} is not one of {}", choices.join(", ")))),
    }
    Ok(())
}

/// Refuses a list, map or text that is longer than its stated limit.
pub fn at_most(field: impl Display, length: usize, limit: usize) -> Result<()> {
    if length > limit {
        let message = format!("its length is {length}, and the limit is {limit}");
        return Err(Error::new(crate::Code::InvalidArgument, "LimitExceeded", message).at(field));
    }
    Ok(())
}

pub fn immutable<T: PartialEq + Debug + ?Sized>(field: impl Display, old: &T, new: &T) -> Result<()> {
    if old != new {
        let message = format!("cannot change from {old:?} to {new:?}: delete the resource and create it again");
        return Err(Error::new(crate::Code::InvalidArgument, "Immutable", message).at(field));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cidrs_get_one_spelling() {
        let mut texts = [" 10.0.0.0/8".to_owned(), "FD00:0::/64".to_owned(), "192.0.2.7".to_owned()];
        cidrs("ranges", &mut texts).unwrap();
        assert_eq!(texts, ["10.0.0.0/8", "fd00::/64", "192.0.2.7/32"]);
    }

    #[test]
    fn host_bits_are_refused_with_both_readings() {
        let error = cidrs("ranges", &mut ["10.0.0.7/24".to_owned()]).unwrap_err();
        assert_eq!(
            error.to_string(),
            r#"ranges[0]: "10.0.0.7/24" has host bits set: write 10.0.0.0/24 or 10.0.0.7/32"#
        );
    }
}
