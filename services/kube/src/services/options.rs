//! Reads a Service's annotations, on top of the operator's defaults and within what the operator allows.

use std::collections::BTreeMap;
use std::net::IpAddr;

use fairlead_proto::labels::Selector;
use fairlead_proto::manifest::suggest;
use fairlead_proto::v1::{DefaultNetwork, HealthCheck, LoadBalancerSpec};
use ipnet::IpNet;

use super::annotations::{
    self, Annotation, FALSE_FRIENDS, Names, OCTAVIA_CLASS, Outcome, PREFIX, RECORDS, TABLE, THEIR_PREFIXES, items,
};
use crate::objects::Service;

#[derive(Clone, Default, clap::Args)]
#[command(next_help_heading = "Services")]
pub struct ServiceArgs {
    /// Handle Services of type LoadBalancer, on this network: a Network, or a cloud network's id or name
    #[arg(long, env = "FAIRLEAD_NETWORK", value_name = "NAME")]
    pub network: Option<String>,
    /// Also take Services that name no loadBalancerClass
    #[arg(long, env = "FAIRLEAD_DEFAULT_CLASS", requires = "network")]
    pub default_class: bool,
    /// Give each Service that is not internal a floating IP on this network
    #[arg(long, env = "FAIRLEAD_FLOATING_NETWORK", value_name = "NAME")]
    pub floating_network: Option<String>,
    /// The value of a fairlead.dev/ annotation for Services that lack it, such as flavor=m1.small
    #[arg(long = "default", env = "FAIRLEAD_DEFAULT", value_name = "ANNOTATION=VALUE")]
    pub defaults: Vec<String>,
    /// Further networks, and clouds, that annotations may name
    #[arg(long, env = "FAIRLEAD_ALLOW_NETWORK", value_name = "NAME", value_delimiter = ',')]
    pub allow_network: Vec<String>,
    /// CIDRs, addresses, floating IP ids and pools that Services may ask for
    #[arg(long, env = "FAIRLEAD_ALLOW_ADDRESS", value_name = "CIDR", value_delimiter = ',')]
    pub allow_address: Vec<String>,
}

#[derive(Clone, Debug, Default)]
pub struct Options {
    pub spec: LoadBalancerSpec,
    pub network: DefaultNetwork,
    pub check: HealthCheck,
    pub internal: bool,
    pub dedicated: bool,
    pub adopt: bool,
    pub skip_cluster_network: bool,
    pub endpoint_network: String,
    pub hostname: String,
    pub node_selector: Selector,
    pub proxy_protocol: String,
    pub proxy_protocol_ports: Vec<u32>,
    pub tcp_idle_seconds: u32,
    pub udp_idle_seconds: u32,
    pub problems: Vec<(Severity, String)>,
}

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Severity {
    /// The Service is served without it.
    Ignored,
    /// No balancer is made, and one that exists keeps its options.
    Refused,
    /// A restriction cannot be read: no balancer is made, and one that exists admits nobody.
    Closed,
}

impl ServiceArgs {
    pub fn check(&self) -> anyhow::Result<()> {
        self.defaults().map(drop).map_err(|problem| anyhow::anyhow!("--default {problem}"))
    }

    /// Empty for the project's default.
    pub fn cloud(&self) -> String {
        self.defaults().expect("they were checked at the start").spec.cloud
    }

    fn defaults(&self) -> Outcome<Options> {
        let mut options = Options::default();
        options.network.network = self.network.clone().unwrap_or_default();
        options.network.floating_network = self.floating_network.clone().unwrap_or_default();
        for default in &self.defaults {
            let (name, value) =
                default.split_once('=').ok_or_else(|| format!("{default:?} is not ANNOTATION=VALUE"))?;
            let name = name.trim_start_matches(PREFIX);
            let row = TABLE.iter().find(|row| row.name == name && name != "adopt").ok_or_else(|| unknown(name))?;
            (row.set)(&mut options, value).map_err(|why| format!("{name}: {why}"))?;
        }
        Ok(options)
    }

    fn allow(&self, names: Names, value: &str) -> Outcome {
        let network = |item: &str| {
            let mut allowed = self.allow_network.iter().chain(&self.network).chain(&self.floating_network);
            allowed.any(|it| it == item || item.split_once('/').is_some_and(|(network, _)| it == network))
        };
        let address = |item: &str| {
            let within = |range: &String| Some(range.parse::<IpNet>().ok()?.contains(&item.parse::<IpAddr>().ok()?));
            self.allow_address.iter().any(|it| it == item || within(it) == Some(true))
        };
        let (allowed, flag): (&dyn Fn(&str) -> bool, _) = match names {
            Names::Nothing => return Ok(()),
            Names::Networks => (&network, "--allow-network"),
            Names::Addresses => (&address, "--allow-address"),
        };
        match items(value).find(|item| !item.is_empty() && !allowed(item)) {
            Some(item) => Err(format!("{item:?} is not among what the shim's {flag} allows")),
            None => Ok(()),
        }
    }
}

fn unknown(name: &str) -> String {
    format!("{name}: unknown annotation: {}", suggest(name, &TABLE.iter().map(|row| row.name).collect::<Vec<_>>()))
}

impl Options {
    pub fn read(args: &ServiceArgs, given: &BTreeMap<String, String>, service: &Service) -> Self {
        // Only controllers write a status, so a Service may always ask for the address that it has.
        let mut args = args.clone();
        let restricted = !args.allow_address.is_empty();
        args.allow_address.extend(service.published().map(str::to_owned));
        let (args, service) = (&args, &service.spec);
        let mut options = args.defaults().expect("they were checked at the start");
        let ranges = &service.load_balancer_source_ranges;
        for row in TABLE.iter().filter(|row| row.name != "source-ranges" || ranges.is_empty()) {
            options.read_row(args, row, given);
        }
        for key in given.keys().filter(|key| !RECORDS.contains(&key.as_str())) {
            options.problems.extend(unread(key, given, options.internal));
        }
        if !ranges.is_empty() {
            match annotations::source_ranges(ranges.iter().map(String::as_str)) {
                Ok(ranges) => options.spec.source_ranges = ranges,
                Err(why) => options.problems.push((Severity::Closed, format!("spec.loadBalancerSourceRanges: {why}"))),
            }
        }
        if let Err(why) = options.read_load_balancer_ip(args, &service.load_balancer_ip, restricted) {
            options.problems.push((Severity::Refused, format!("spec.loadBalancerIP: {why}")));
        }
        options
    }

    /// Ours wins over theirs. Two of theirs must agree.
    fn read_row(&mut self, args: &ServiceArgs, row: &Annotation, given: &BTreeMap<String, String>) {
        let own = format!("{PREFIX}{}", row.name);
        let theirs = row.theirs.iter().filter_map(|(key, convert)| Some((*key, convert(given.get(*key)?.trim()))));
        let values: Vec<_> = match given.get(&own) {
            Some(value) => vec![(own.as_str(), Ok(value.trim().to_owned()))],
            None => theirs.filter(|(_, value)| value.as_deref() != Ok("")).collect(),
        };
        let Some((key, value)) = values.first().cloned() else { return };
        let rival = values.iter().find(|(_, other)| *other != value);
        let value = rival.map_or(value, |(rival, _)| Err(format!("contradicts {rival}: settle it with {own}")));
        let outcome = value.and_then(|value| {
            args.allow(row.names, &value)?;
            (row.set)(self, &value)
        });
        let severity = match row.restricts {
            true => Severity::Closed,
            false if key == own || row.names != Names::Nothing => Severity::Refused,
            false => Severity::Ignored,
        };
        self.problems.extend(outcome.err().map(|why| (severity, format!("{key}: {why}"))));
    }

    /// It is the floating IP of a public Service, and the fixed address of any other.
    fn read_load_balancer_ip(&mut self, args: &ServiceArgs, address: &str, restricted: bool) -> Outcome {
        if address.is_empty() || !self.network.addresses.is_empty() {
            return Ok(());
        }
        let public = self.is_public();
        if public || restricted {
            args.allow(Names::Addresses, address)?;
        }
        if !public {
            self.network.addresses = vec![address.to_owned()];
        } else if self.network.floating_ip.is_empty() {
            address.clone_into(&mut self.network.floating_ip);
        }
        Ok(())
    }

    pub fn is_public(&self) -> bool {
        !(self.internal || self.network.floating_network.is_empty() && self.network.floating_ip.is_empty())
    }

    pub fn severity(&self) -> Option<Severity> {
        self.problems.iter().map(|(severity, _)| *severity).max()
    }

    /// The problems that are, or are not, merely ignored, as one message.
    pub fn complaint(&self, ignored: bool) -> Option<String> {
        let problems = self.problems.iter().filter(|(severity, _)| (*severity == Severity::Ignored) == ignored);
        problems.map(|(_, problem)| problem.clone()).reduce(|all, next| format!("{all}; {next}"))
    }
}

/// What is wrong with an annotation that no row reads, if it is meant for a load balancer.
fn unread(key: &str, given: &BTreeMap<String, String>, internal: bool) -> Option<(Severity, String)> {
    let spellings = |row: &'static Annotation| {
        row.theirs
            .iter()
            .map(|(key, _)| (*key).to_owned())
            .chain([format!("{PREFIX}{}", row.name)])
            .map(move |it| (row, it))
    };
    if !key.starts_with(PREFIX) && !THEIR_PREFIXES.iter().any(|prefix| key.starts_with(prefix)) {
        return None;
    }
    match TABLE.iter().flat_map(spellings).find(|(_, known)| known.eq_ignore_ascii_case(key)) {
        Some((_, known)) if known == key => return None,
        Some((row, known)) if row.restricts => return Some((Severity::Closed, format!("{key}: write {known}"))),
        _ => {}
    }
    if let Some(name) = key.strip_prefix(PREFIX) {
        return Some((Severity::Refused, format!("{PREFIX}{}", unknown(name))));
    }
    if key == OCTAVIA_CLASS && !internal && !given.contains_key("fairlead.dev/floating-network") {
        return Some((Severity::Refused, format!("{key}: name the class's network in {PREFIX}floating-network")));
    }
    let friend = FALSE_FRIENDS.iter().find(|(name, _)| *name == key);
    Some((Severity::Ignored, format!("{key}: {}", friend.map_or("Fairlead has no such option", |(_, why)| why))))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(given: &[(&str, &str)]) -> Options {
        let (allow_network, allow_address) = (vec!["storage".into()], vec!["203.0.113.0/28".into()]);
        let args =
            ServiceArgs { network: Some("nodes".into()), allow_network, allow_address, ..ServiceArgs::default() };
        let given = given.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect();
        Options::read(&args, &given, &Service::default())
    }

    #[test]
    fn other_controllers_annotations_keep_their_meaning() {
        let options = read(&[
            ("yawol.stackit.cloud/tcpProxyProtocol", "true"),
            ("yawol.stackit.cloud/tcpProxyProtocolPortsFilter", "80, 443"),
            ("yawol.stackit.cloud/udpIdleTimeout", "5m30s"),
            ("yawol.stackit.cloud/additionalNetworks", "storage"),
            ("yawol.stackit.cloud/loadBalancerSourceRanges", "192.0.2.9/24, 2001:db8::/32"),
            ("yawol.stackit.cloud/replicas", "1"),
            ("fairlead.dev/replicas", "3"),
            ("loadbalancer.openstack.org/timeout-client-data", "50000"),
            ("loadbalancer.openstack.org/lb-method", "SOURCE_IP"),
        ]);
        assert_eq!(options.problems, []);
        assert_eq!((&*options.proxy_protocol, &*options.proxy_protocol_ports), ("v2", &[80, 443][..]));
        assert_eq!((options.tcp_idle_seconds, options.udp_idle_seconds, options.spec.replicas), (50, 330, 3));
        assert_eq!(options.spec.source_ranges, ["192.0.2.0/24", "2001:db8::/32"]);
        assert_eq!((&*options.spec.affinity, &*options.spec.additional_networks[0].network), ("ClientIP", "storage"));
    }

    #[test]
    fn what_cannot_be_honoured_is_weighed_by_the_harm_of_ignoring_it() {
        for (key, value, severity) in [
            ("example.com/anything", "?", None),
            ("fairlead.dev/floating-ip", "203.0.113.7", None),
            ("yawol.stackit.cloud/logForward", "true", Some(Severity::Ignored)),
            ("loadbalancer.openstack.org/lb-method", "LEAST_CONNECTIONS", Some(Severity::Ignored)),
            ("fairlead.dev/replicas", "two", Some(Severity::Refused)),
            ("fairlead.dev/interal", "true", Some(Severity::Refused)),
            ("fairlead.dev/additional-networks", "storage,management", Some(Severity::Refused)),
            ("yawol.stackit.cloud/existingFloatingIP", "203.0.113.77", Some(Severity::Refused)),
            ("loadbalancer.openstack.org/class", "office", Some(Severity::Refused)),
            ("yawol.stackit.cloud/internalLB", "yes please", Some(Severity::Closed)),
            ("yawol.stackit.cloud/internalLb", "true", Some(Severity::Closed)),
            ("yawol.stackit.cloud/loadBalancerSourceRanges", "10.0.0.0/33", Some(Severity::Closed)),
            ("fairlead.dev/source-ranges", ",", Some(Severity::Closed)),
        ] {
            assert_eq!(read(&[(key, value)]).severity(), severity, "{key}: {value}");
        }
    }

    #[test]
    fn the_manuals_table_is_generated() {
        let file = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/annotations.md");
        let page = std::fs::read_to_string(file).unwrap();
        let start = page.find("| `fairlead.dev/` |").unwrap();
        let end = page[start..].find("\n\n").unwrap() + start + 1;
        let fresh = [&page[..start], &annotations::reference(), &page[end..]].concat();
        if std::env::var_os("UPDATE_DOCS").is_some() {
            return std::fs::write(file, fresh).unwrap();
        }
        assert!(page == fresh, "docs/annotations.md is out of date: run `make docs`");
    }
}
