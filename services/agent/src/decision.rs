//! Which endpoints each frontend uses, given the configuration and the checks.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;

use crate::config::{Balancer, Config, Endpoint, FrontendPort, Group, Listener, Target, same_family};
use crate::health::Verdict;

pub struct Decision {
    pub config: Arc<Config>,
    pub choices: BTreeMap<FrontendPort, Choice>,
}

pub struct Choice {
    /// An index into the configuration's.
    pub balancer: usize,
    /// Those that may keep their flows, in order of target. Only those with weight get new ones.
    pub endpoints: Vec<Endpoint>,
    /// These are the earlier endpoints, because none of the wanted ones has had its first check.
    pub waiting: bool,
    pub proxied: bool,
}

impl Decision {
    pub fn new(config: Arc<Config>, verdict: impl Fn(&Listener, Target) -> Verdict, before: Option<&Self>) -> Self {
        let mut choices = BTreeMap::new();
        for (index, balancer) in config.balancers.iter().enumerate() {
            for (frontend, listener) in balancer.frontends() {
                let before = before.and_then(|before| before.choices.get(&frontend));
                let (mut endpoints, mut unknown) = (Vec::new(), false);
                let usable = |target: Target| obstacle(&config.group, listener, target).is_none();
                let fits =
                    |target: Target| listener.proxy.is_some() || same_family(target.address.ip(), frontend.address);
                for &Endpoint { target, weight } in
                    listener.endpoints.iter().filter(|it| fits(it.target) && usable(it.target))
                {
                    match verdict(listener, target) {
                        Verdict::Healthy(asked) => endpoints.push(Endpoint { target, weight: weigh(weight, asked) }),
                        Verdict::Failed(_) => {}
                        // If it is in use, only its check is new.
                        Verdict::Unknown if before.is_some_and(|it| it.has(target.address)) => {
                            endpoints.push(Endpoint { target, weight });
                        }
                        Verdict::Unknown => unknown = true,
                    }
                }
                let waiting = unknown && endpoints.iter().all(|endpoint| endpoint.weight == 0);
                if let Some(before) = before.filter(|_| waiting) {
                    endpoints = before.endpoints.iter().filter(|it| fits(it.target)).copied().collect();
                }
                endpoints.sort_by_key(|endpoint| endpoint.target);
                endpoints.dedup_by_key(|endpoint| endpoint.target);
                choices.insert(
                    frontend,
                    Choice { balancer: index, endpoints, waiting, proxied: listener.proxy.is_some() },
                );
            }
        }
        Self { config, choices }
    }

    /// Whether flows that `before` allowed may have to go.
    pub fn withdraws_from(&self, before: &Self) -> bool {
        before.choices.iter().any(|(frontend, old)| {
            self.choices.get(frontend).is_none_or(|new| {
                self.config.balancers[new.balancer].ranges != before.config.balancers[old.balancer].ranges
                    || old.endpoints.iter().any(|endpoint| !new.has(endpoint.target.address))
            })
        })
    }

    pub fn frontends<'a>(
        &'a self,
        balancer: &'a Balancer,
    ) -> impl Iterator<Item = (FrontendPort, &'a Listener, &'a Choice)> {
        balancer.frontends().map(|(frontend, listener)| (frontend, listener, &self.choices[&frontend]))
    }
}

impl Choice {
    pub fn has(&self, address: SocketAddr) -> bool {
        self.endpoints.binary_search_by_key(&address, |endpoint| endpoint.target.address).is_ok()
    }
}

/// A weight of 0 in the configuration drains an endpoint, whatever it asks for.
pub fn weigh(configured: u32, asked: Option<u32>) -> u32 {
    asked.filter(|_| configured > 0).unwrap_or(configured)
}

/// Why this machine cannot use an endpoint, however healthy.
pub fn obstacle(group: &Group, listener: &Listener, target: Target) -> Option<&'static str> {
    let has_source = group.interface(target.network).is_some_and(|interface| match listener.proxy {
        Some(_) => interface.own_like(target.address.ip()).is_some(),
        None => interface.snat.iter().any(|snat| same_family(*snat, target.address.ip())),
    });
    (!has_source).then_some("the balancer has no source address of its family on its network")
}

#[cfg(test)]
pub mod tests {
    use fairlead_proto::v1::{AgentBalancer, AgentConfig, AgentEndpoint, AgentInterface, AgentListener};

    use super::*;

    /// One TCP listener whose endpoints are 10.1.0.0 plus these numbers, with these weights.
    pub fn config(endpoints: &[(u16, u32)]) -> Arc<Config> {
        let endpoint = |&(number, weight): &(u16, u32)| {
            let address = crate::selection::tests::endpoint(number, weight).target.address.ip().to_string();
            AgentEndpoint { address, port: 80, weight, interface: 0 }
        };
        let listener =
            AgentListener { port: 80, endpoints: endpoints.iter().map(endpoint).collect(), ..Default::default() };
        let balancer =
            AgentBalancer { addresses: vec!["10.0.0.9".into()], listeners: vec![listener], ..Default::default() };
        let interface = AgentInterface {
            mac: "02:00:00:00:00:01".into(),
            snat_addresses: vec!["10.0.0.8".into()],
            ..Default::default()
        };
        let config = AgentConfig { interfaces: vec![interface], balancers: vec![balancer], ..Default::default() };
        Config::parse(&config).unwrap().into()
    }

    fn chosen(decision: &Decision) -> (Vec<String>, bool) {
        let choice = decision.choices.values().next().unwrap();
        (choice.endpoints.iter().map(|it| it.target.address.ip().to_string()).collect(), choice.waiting)
    }

    #[test]
    fn a_listener_never_refuses_for_want_of_a_first_check() {
        let before = Decision::new(config(&[(1, 1)]), |_, _| Verdict::Healthy(None), None);
        let unchecked = |endpoints| chosen(&Decision::new(config(endpoints), |_, _| Verdict::Unknown, Some(&before)));
        assert_eq!(unchecked(&[(1, 1), (2, 1)]), (vec!["10.1.0.1".to_owned()], false));
        assert_eq!(unchecked(&[(2, 1)]), (vec!["10.1.0.1".to_owned()], true));
        assert_eq!(unchecked(&[]), (vec![], false));
    }
}
