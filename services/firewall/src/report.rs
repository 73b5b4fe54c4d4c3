//! What each owner is told after a pass. One owner's trouble shows on that owner's resource alone,
//! and a pass writes only the statuses that change.

use fairlead_proto::v1::{Allow, Firewall, FirewallRule, Metadata};
use fairlead_proto::{Code, Conditions, Error, Kind, READY, Result};
use fairlead_store::{Key, Task, Tx, View};

use crate::kinds::check_access;
use crate::rules::plan::{Difference, Held, Plan};
use crate::rules::{Coverage, Rule, wire};
use crate::wanted::{self, Wanted};

/// The condition of a Firewall whose group admits exactly the sum of all its owners' rules.
pub const IN_SYNC: &str = "InSync";
/// How many rules one message names.
const NAMED_RULES: usize = 10;

/// News for one FirewallRule.
pub struct Report {
    /// As the pass saw it.
    metadata: Metadata,
    news: News,
}

enum News {
    Ready(Option<Error>),
    Withdrawn,
}

/// None if the rule's status says so already.
fn report(rule: &FirewallRule, news: News) -> Option<Report> {
    let ready = rule.condition(READY).filter(|it| it.observed_generation == rule.metadata.generation);
    let known = ready.is_some_and(|ready| match &news {
        News::Ready(None) => ready.is_true(),
        News::Ready(Some(error)) => ready.reason == error.reason && ready.message == error.to_string(),
        News::Withdrawn => false,
    });
    (!known).then(|| Report { metadata: rule.metadata.clone(), news })
}

/// For a pass that did not get to the rules. If `nothing_in_force`, there is nothing to withdraw either.
pub fn without_group<'a>(
    rules: impl Iterator<Item = &'a FirewallRule>,
    error: &Error,
    nothing_in_force: bool,
) -> Vec<Report> {
    let tell = |rule: &FirewallRule| match rule {
        _ if rule.is_deleting() && nothing_in_force => report(rule, News::Withdrawn),
        // Silence from the cloud is no evidence against what is in force.
        _ if rule.is_ready() && error.is_transient() => None,
        _ => report(rule, News::Ready(Some(error.clone()))),
    };
    rules.filter_map(tell).collect()
}

pub async fn send(task: &Task<Firewall>, reports: Vec<Report>) -> Result<()> {
    if reports.is_empty() {
        return Ok(());
    }
    task.write(move |tx| {
        write(tx, &reports);
        Ok(())
    })
    .await
}

pub fn write(tx: &mut Tx<'_>, reports: &[Report]) {
    for Report { metadata: Metadata { project, name, uid, generation, .. }, news } in reports {
        if tx.get::<FirewallRule>(project, name).is_none_or(|stored| stored.metadata.uid != *uid) {
            continue;
        }
        match news {
            News::Withdrawn => tx.remove(&Key::new::<FirewallRule>(project, name)),
            News::Ready(obstacle) => {
                tx.update(project, name, |it: &mut FirewallRule| {
                    it.status.report(READY, *generation, obstacle.as_ref())
                });
            }
        }
    }
}

/// A group as a plan has left it.
pub struct Standing<'a> {
    view: &'a View,
    wanted: &'a Wanted<'a>,
    plan: &'a Plan<'a>,
    group: &'a str,
    /// What the group admits. None if it has every wanted rule.
    admitted: Option<Coverage>,
    /// The wanted rules that it does not admit in any spelling.
    lacking: Vec<&'a Rule>,
    /// Why it admits more than is wanted.
    excess: Option<Error>,
}

impl<'a> Standing<'a> {
    pub fn new(view: &'a View, wanted: &'a Wanted<'a>, plan: &'a Plan<'a>, held: &'a [Held], group: &'a str) -> Self {
        let difference = Difference::new(&wanted.rules, held);
        let excess = plan.why_held().and_then(|error| cannot_remove(error, &difference.excess(&wanted.rules)));
        let mut lacking = difference.missing;
        let admitted = (!lacking.is_empty()).then(|| Coverage::new(held.iter().filter_map(|it| it.rule.clone())));
        lacking.retain(|rule| admitted.as_ref().is_some_and(|it| !it.covers(rule)));
        Self { view, wanted, plan, group, admitted, lacking, excess }
    }

    pub fn gap(&self) -> Option<Error> {
        self.excess.clone().or_else(|| self.cannot_add(self.lacking.iter().copied()))
    }

    pub fn own(&self) -> Option<Error> {
        let firewall = self.wanted.firewall;
        self.excess.clone().or_else(|| self.obstacle(&firewall.spec.allow, || wanted::own(firewall)))
    }

    pub fn reports(&self) -> Vec<Report> {
        self.wanted.parts.iter().filter_map(|rule| report(rule, self.news(rule))).collect()
    }

    fn news(&self, rule: &FirewallRule) -> News {
        let allow = &rule.spec.allow;
        // The excess may be what an earlier spec asked for, of which there is no record.
        let edited = rule.metadata.generation > 1 && !rule.is_ready();
        match (&self.excess, check_access(self.wanted.firewall, &rule.metadata)) {
            (None, _) | (_, Err(_)) if rule.is_deleting() => News::Withdrawn,
            (_, Err(refusal)) => News::Ready(Some(refusal)),
            (Some(excess), _) if edited || rule.is_deleting() => News::Ready(Some(excess.clone())),
            _ => News::Ready(self.obstacle(allow, || wanted::read(allow))),
        }
    }

    /// What keeps one owner's rules from being in force.
    fn obstacle(&self, list: &[Allow], rules: impl FnOnce() -> Vec<Rule>) -> Option<Error> {
        self.wanted.check_peers(self.view, list).err().or_else(|| {
            let admitted = self.admitted.as_ref().filter(|_| !self.lacking.is_empty())?;
            let mut rules = rules();
            rules.retain(|rule| !admitted.covers(rule));
            self.cannot_add(self.lacking.iter().copied().filter(|it| rules.iter().any(|rule| rule.overlaps(it))))
        })
    }

    fn cannot_add<'r>(&self, rules: impl Iterator<Item = &'r Rule>) -> Option<Error> {
        let mut rules = rules.peekable();
        let error = self.plan.why_missing(rules.peek()?)?;
        let message = if error.code == Code::PermissionDenied {
            let commands = some(rules, |rule| wire::create_command(rule, self.group, &self.wanted.groups), "; ");
            format!("the cloud forbids adding rules. An admin can run: {commands}")
        } else {
            format!("not in force: {}: {error}", some(rules, Rule::to_string, ", "))
        };
        Some(Error::new(error.code, &error.reason, message))
    }
}

fn cannot_remove(error: &Error, excess: &[&Held]) -> Option<Error> {
    let command = |held: &&Held| format!("openstack security group rule delete {}", held.id);
    let commands = some(excess.iter(), command, "; ");
    let message = format!("the cloud forbids removing rules that nobody asks for. An admin can run: {commands}");
    (!excess.is_empty()).then(|| Error::new(error.code, &error.reason, message))
}

/// The first few. The rest is not counted, since a count would rewrite the status at every change.
fn some<T>(mut items: impl Iterator<Item = T>, show: impl Fn(T) -> String, separator: &str) -> String {
    let named = items.by_ref().take(NAMED_RULES).map(show).collect::<Vec<_>>().join(separator);
    if items.next().is_some() { format!("{named} # and more") } else { named }
}
