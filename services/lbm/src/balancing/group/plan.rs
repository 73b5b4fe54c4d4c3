//! Which of a group's machines to make, retire and delete. New comes before old goes, and silence
//! alone is no evidence of death.

use std::time::Duration;

/// How long a machine has to answer a roll call.
pub const GRACE: Duration = Duration::from_secs(5);
/// How long a retiring machine may drain its proxied connections.
const DRAIN: Duration = Duration::from_secs(300);

/// What is known of one machine. The group's are listed oldest first.
#[derive(Clone, Debug, Default)]
pub struct Observed {
    pub name: String,
    /// It was made from another image, flavor or set of networks than is wanted now.
    pub outdated: bool,
    /// An operator asked for its replacement.
    pub condemned: bool,
    /// It has been declared dead.
    pub dead: bool,
    pub deleting: bool,
    pub retiring_for: Option<Duration>,
    /// What the cloud says, if that is `Stopped`, `Failed` or `Gone`.
    pub cloud_verdict: Option<String>,
    /// None until its agent first reports.
    pub report: Option<Report>,
}

#[derive(Clone, Debug, Default)]
pub struct Report {
    pub active: bool,
    pub ready: bool,
    pub drained: bool,
    /// The report is no older than the last roll call.
    pub answered: bool,
    pub silent_peers: Vec<String>,
}

impl Observed {
    pub fn lives(&self) -> bool {
        !self.dead && !self.deleting && self.cloud_verdict.is_none()
    }

    fn stays(&self) -> bool {
        self.lives() && self.retiring_for.is_none()
    }

    /// It counts toward the replicas.
    pub fn is_wanted(&self) -> bool {
        self.stays() && !self.outdated && !self.condemned
    }

    pub fn says(&self, test: impl Fn(&Report) -> bool) -> bool {
        self.lives() && self.report.as_ref().is_some_and(test)
    }
}

pub struct Situation<'a> {
    pub machines: &'a [Observed],
    pub replicas: usize,
    /// The age of the last roll call, if there was one.
    pub roll_call: Option<Duration>,
    /// False while deaths have been too frequent to make another machine.
    pub may_create: bool,
}

#[derive(Debug, PartialEq)]
pub enum Step {
    CallRoll,
    DeclareDead { machine: String, evidence: String },
    Create { reason: String },
    Retire { machine: String, reason: &'static str },
    Delete { machine: String, reason: &'static str },
}

impl Situation<'_> {
    /// Whether time alone may change the plan.
    pub fn is_waiting(&self) -> bool {
        self.machines.len() != self.replicas || self.machines.iter().any(|it| !it.is_wanted() || self.is_doubted(it))
    }

    fn accuser(&self, machine: &Observed, test: impl Fn(&Report) -> bool) -> Option<&Observed> {
        self.machines
            .iter()
            .find(|peer| peer.says(|report| report.silent_peers.contains(&machine.name) && test(report)))
    }

    /// A machine that has never reported is still starting, and its peers do not hear it either.
    pub fn is_doubted(&self, machine: &Observed) -> bool {
        machine.says(|report| !report.answered || machine.condemned || self.accuser(machine, |_| true).is_some())
    }

    pub fn plan(&self) -> Vec<Step> {
        let deaths: Vec<Step> = self.machines.iter().filter_map(|machine| self.death(machine)).collect();
        if !deaths.is_empty() {
            return deaths;
        }
        let mut steps: Vec<Step> = self.machines.iter().filter_map(|machine| self.deletion(machine)).collect();
        let doubts = self.machines.iter().any(|machine| machine.says(|it| it.answered) && self.is_doubted(machine));
        if doubts && self.roll_call.is_none_or(|age| age > GRACE * 2) {
            steps.push(Step::CallRoll);
        }
        steps.extend(self.retirement());
        steps.extend(self.creations());
        steps
    }

    fn death(&self, machine: &Observed) -> Option<Step> {
        let silent = machine.says(|report| !report.answered) && self.roll_call.is_some_and(|age| age >= GRACE);
        let evidence = match (&machine.cloud_verdict, self.accuser(machine, |report| report.answered)) {
            _ if machine.dead || machine.deleting => return None,
            (Some(state), _) => format!("the cloud reports it as {state}"),
            (None, Some(peer)) if silent => format!("neither {} nor the control plane hears it", peer.name),
            (None, None) if silent && machine.condemned => "it was to be replaced, and does not answer".to_owned(),
            _ => return None,
        };
        Some(Step::DeclareDead { machine: machine.name.clone(), evidence })
    }

    fn count(&self, test: impl Fn(&Observed) -> bool) -> usize {
        self.machines.iter().filter(|machine| test(machine)).count()
    }

    fn can_serve(&self, machine: &Observed) -> bool {
        machine.stays() && machine.says(|report| report.ready && report.answered)
    }

    fn deletion(&self, machine: &Observed) -> Option<Step> {
        let relieved = self.machines.iter().any(|peer| peer.stays() && peer.says(|report| report.active));
        let reason = match (&machine.report, machine.retiring_for) {
            _ if machine.deleting => return None,
            // It carries nothing, and keeping it would let failed boots pile up ports.
            (None, _) if !machine.is_wanted() => "it never served",
            _ if machine.dead && self.count(|it| self.can_serve(it)) >= self.replicas => "its replacement is ready",
            (Some(report), Some(_)) if report.drained && relieved => "it has drained",
            (_, Some(time)) if time >= DRAIN && relieved => "its time to drain is over",
            _ => return None,
        };
        Some(Step::Delete { machine: machine.name.clone(), reason })
    }

    /// One at a time, and only one that the others can do without. The active machine goes last.
    fn retirement(&self) -> Option<Step> {
        if self.machines.iter().any(|machine| machine.lives() && machine.retiring_for.is_some()) {
            return None;
        }
        let surplus = self.count(Observed::is_wanted) > self.replicas;
        let spare = |machine: &&Observed| {
            let others = self.count(|it| it.name != machine.name && self.can_serve(it));
            machine.stays() && (surplus || !machine.is_wanted()) && others >= self.replicas
        };
        let order = |machine: &&Observed| (machine.is_wanted(), machine.says(|it| it.active), self.can_serve(machine));
        let machine = self.machines.iter().rev().filter(spare).min_by_key(order)?;
        let reason = match machine {
            Observed { condemned: true, .. } => "an operator asked",
            Observed { outdated: true, .. } => "its successor is ready",
            _ => "there are more machines than replicas",
        };
        Some(Step::Retire { machine: machine.name.clone(), reason })
    }

    /// Up to the replicas at once, but during a roll only one above them.
    fn creations(&self) -> impl Iterator<Item = Step> {
        let missing = self.replicas.saturating_sub(self.count(Observed::is_wanted));
        // Of the dead, those that served wait for their replacements. All else takes a place until it is gone.
        let places = self.count(|it| !(it.dead && it.report.is_some()));
        let rolling = self.machines.iter().find(|it| it.stays() && !it.is_wanted() && it.report.is_some());
        let room = (self.replicas + usize::from(rolling.is_some())).saturating_sub(places);
        let reason = match self.machines.iter().find(|it| it.dead).or(rolling) {
            Some(old) => format!("to replace {}", old.name),
            None => format!("to have {}", self.replicas),
        };
        let count = if self.may_create { missing.min(room) } else { 0 };
        (0..count).map(move |_| Step::Create { reason: reason.clone() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn standby(name: &str) -> Observed {
        let report = Report { ready: true, answered: true, ..Report::default() };
        Observed { name: name.into(), report: Some(report), ..Observed::default() }
    }

    fn active(name: &str) -> Observed {
        saying(standby(name), |report| report.active = true)
    }

    fn booting(name: &str) -> Observed {
        Observed { name: name.into(), ..Observed::default() }
    }

    fn saying(mut machine: Observed, edit: impl FnOnce(&mut Report)) -> Observed {
        edit(machine.report.as_mut().unwrap());
        machine
    }

    fn old(machine: Observed) -> Observed {
        Observed { outdated: true, ..machine }
    }

    fn retiring(machine: Observed) -> Observed {
        Observed { retiring_for: Some(Duration::ZERO), ..machine }
    }

    fn plan_after(roll_call: Option<Duration>, machines: &[Observed]) -> String {
        let steps = Situation { machines, replicas: 2, roll_call, may_create: true }.plan();
        let word = |step| match step {
            Step::CallRoll => "call".to_owned(),
            Step::DeclareDead { machine, .. } => format!("dead {machine}"),
            Step::Create { .. } => "create".to_owned(),
            Step::Retire { machine, .. } => format!("retire {machine}"),
            Step::Delete { machine, .. } => format!("delete {machine}"),
        };
        steps.into_iter().map(word).collect::<Vec<_>>().join(", ")
    }

    fn plan(machines: &[Observed]) -> String {
        plan_after(None, machines)
    }

    #[test]
    fn a_new_group_makes_all_its_machines_at_once_and_then_rests() {
        assert_eq!(plan(&[]), "create, create");
        assert_eq!(plan(&[booting("a"), booting("b")]), "");
        assert_eq!(plan(&[active("a"), standby("b")]), "");
    }

    #[test]
    fn a_roll_goes_new_before_old_and_moves_traffic_once() {
        let drained = |machine| saying(retiring(old(machine)), |report| report.drained = true);
        for (machines, steps) in [
            (vec![old(active("a")), old(standby("b"))], "create"),
            (vec![old(active("a")), old(standby("b")), booting("c")], ""),
            (vec![old(active("a")), old(standby("b")), standby("c")], "retire b"),
            (vec![old(active("a")), drained(standby("b")), standby("c")], "delete b"),
            (vec![old(active("a")), standby("c")], "create"),
            (vec![old(active("a")), standby("c"), standby("d")], "retire a"),
            (vec![retiring(old(active("a"))), standby("c"), standby("d")], ""),
            (vec![drained(standby("a")), active("c"), standby("d")], "delete a"),
        ] {
            assert_eq!(plan(&machines), steps, "{machines:#?}");
        }
    }

    #[test]
    fn scaling_down_takes_a_standby() {
        assert_eq!(plan(&[standby("a"), standby("b"), active("c")]), "retire b");
    }

    #[test]
    fn a_dead_machine_goes_after_its_replacement_is_ready() {
        let stopped = Observed { cloud_verdict: Some("Stopped".into()), ..active("a") };
        let dead = Observed { dead: true, ..stopped.clone() };
        assert_eq!(plan(&[stopped, active("b")]), "dead a");
        assert_eq!(plan(&[dead.clone(), active("b")]), "create");
        assert_eq!(plan(&[dead.clone(), active("b"), booting("c")]), "");
        assert_eq!(plan(&[dead, active("b"), standby("c")]), "delete a");
    }

    #[test]
    fn a_failed_boot_is_gone_before_the_next_begins() {
        let failed = Observed { dead: true, ..booting("b") };
        assert_eq!(plan(&[active("a"), failed.clone()]), "delete b");
        assert_eq!(plan(&[active("a"), Observed { deleting: true, ..failed }]), "");
    }

    #[test]
    fn only_a_machine_that_neither_a_peer_nor_the_control_plane_hears_is_dead() {
        let unheard = |machine| saying(machine, |report| report.answered = false);
        let accusing = |machine, peer: &str| saying(machine, |report| report.silent_peers.push(peer.into()));
        assert_eq!(plan(&[standby("a"), accusing(active("b"), "a")]), "call");
        for (machines, steps) in [
            ([unheard(standby("a")), accusing(active("b"), "a")], "dead a"),
            ([unheard(standby("a")), unheard(active("b"))], ""),
            ([unheard(standby("a")), active("b")], ""),
            ([unheard(standby("a")), unheard(accusing(active("b"), "a"))], ""),
            ([accusing(active("a"), "b"), accusing(active("b"), "a")], ""),
        ] {
            assert_eq!(plan_after(Some(GRACE), &machines), steps, "{machines:#?}");
        }
    }
}
