//! When each check is due, and what its results add up to. It has no socket and no clock.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::time::Duration;

use tokio::time::Instant;

use super::Verdict;
use super::probe::{Outcome, Probe};
use crate::config::Check;

/// An endpoint that has never passed is probably starting: it is tried after this, then half as often each time.
const EAGER: Duration = Duration::from_millis(50);
/// While another machine vouches for the healthy endpoints, about this many are checked in an interval, in turns.
const SAMPLE: u64 = 128;

#[derive(Default)]
pub struct Agenda {
    records: HashMap<Probe, Record>,
    /// By `Record::place`. It has every probe that is not running.
    queue: BTreeMap<(Instant, u64), Probe>,
    serial: u64,
    digest: u64,
}

struct Record {
    verdict: Verdict,
    /// Results in a row that speak against the verdict.
    against: u32,
    /// Its part of the digest.
    finding: u64,
    has_passed: bool,
    started: u32,
    /// When it is next due, and a number that no other has.
    place: (Instant, u64),
}

impl Agenda {
    pub fn follow(&mut self, wanted: HashSet<Probe>, now: Instant) {
        for (_, record) in self.records.extract_if(|probe, _| !wanted.contains(probe)) {
            self.queue.remove(&record.place);
            self.digest ^= record.finding;
        }
        for probe in wanted {
            if let Entry::Vacant(entry) = self.records.entry(probe) {
                self.serial += 1;
                let (verdict, place) = (Verdict::Unknown, (now, self.serial));
                self.queue.insert(place, entry.key().clone());
                entry.insert(Record { verdict, against: 0, finding: 0, has_passed: false, started: 0, place });
            }
        }
    }

    pub fn verdict(&self, probe: &Probe) -> Verdict {
        self.records.get(probe).map(|record| record.verdict.clone()).unwrap_or_default()
    }

    pub fn verdicts(&self) -> impl Iterator<Item = (&Probe, &Verdict)> {
        self.records.iter().map(|(probe, record)| (probe, &record.verdict))
    }

    /// Equal on two machines if they have the same probes, and each one's latest result is the same on both.
    pub fn digest(&self) -> u64 {
        self.digest
    }

    pub fn next_due(&self) -> Option<Instant> {
        self.queue.keys().next().map(|(due, _)| *due)
    }

    /// The probes to start. None of them is due again until its result is noted.
    pub fn take_due(&mut self, now: Instant, vouched: bool) -> Vec<Probe> {
        let rounds = if vouched { (self.records.len() as u64).div_ceil(SAMPLE) } else { 1 };
        let mut probes = Vec::new();
        while let Some(first) = self.queue.first_entry().filter(|first| first.key().0 <= now) {
            let probe = first.remove();
            let record = self.records.get_mut(&probe).expect("a probe leaves the queue with its record");
            record.place.0 = next_due(record.place.0, record.start(&probe.check), now);
            if record.is_steady() && !(record.place.1 + u64::from(record.started)).is_multiple_of(rounds) {
                self.queue.insert(record.place, probe);
            } else {
                probes.push(probe);
            }
        }
        probes
    }

    /// Returns whether the verdict changed.
    pub fn note(&mut self, probe: Probe, outcome: Outcome) -> bool {
        let Some(record) = self.records.get_mut(&probe) else { return false };
        let finding = BuildHasherDefault::<DefaultHasher>::new().hash_one((&probe, outcome.as_ref().ok()));
        self.digest ^= std::mem::replace(&mut record.finding, finding) ^ finding;
        let changed = record.note(&probe.check, outcome);
        self.queue.insert(record.place, probe);
        changed
    }
}

/// It keeps to the beat. Else all checks that a stall made late would go together from then on.
fn next_due(due: Instant, pause: Duration, now: Instant) -> Instant {
    let pause = pause.max(Duration::from_millis(1));
    now + pause - Duration::from_nanos(((now - due).as_nanos() % pause.as_nanos()) as u64)
}

impl Record {
    /// Returns the time until the check after this one.
    fn start(&mut self, check: &Check) -> Duration {
        self.started = self.started.saturating_add(1);
        match (self.has_passed, self.started) {
            (false, started) => check.interval.min(EAGER * (1 << (started - 1).min(16))),
            // Endpoints that came together would else be checked together for ever.
            (true, 2) => check.interval.mul_f32(rand::random()),
            (true, _) => check.interval,
        }
    }

    fn is_steady(&self) -> bool {
        matches!(self.verdict, Verdict::Healthy(_)) && self.against == 0
    }

    fn note(&mut self, check: &Check, outcome: Outcome) -> bool {
        let needed = match (&self.verdict, &outcome) {
            (Verdict::Healthy(_), Err(_)) => check.fall,
            (Verdict::Failed(_), Ok(_)) if self.has_passed => check.rise,
            _ => 1,
        };
        self.has_passed |= outcome.is_ok();
        self.against += 1;
        if self.against < needed {
            return false;
        }
        self.against = 0;
        let verdict = outcome.map_or_else(Verdict::Failed, Verdict::Healthy);
        std::mem::replace(&mut self.verdict, verdict) != self.verdict
    }
}

#[cfg(test)]
mod tests {
    use super::super::Failure;
    use super::*;

    const INTERVAL: Duration = Duration::from_secs(2);

    fn probe(number: u16) -> Probe {
        let (interval, timeout) = (INTERVAL, Duration::from_secs(1));
        let check = Check {
            port: None,
            http_path: None,
            weight_header: None,
            proxy: None,
            interval,
            timeout,
            rise: 3,
            fall: 2,
        };
        Probe::new(crate::selection::tests::endpoint(number, 1).target, &check.into())
    }

    fn outcome(passes: bool) -> Outcome {
        passes.then_some(None).ok_or(Failure { reason: String::new(), answered: true })
    }

    fn agenda(numbers: impl IntoIterator<Item = u16>, now: Instant) -> Agenda {
        let mut agenda = Agenda::default();
        agenda.follow(numbers.into_iter().map(probe).collect(), now);
        agenda
    }

    /// Runs all that is due, of which `dead` fail, and gives their number.
    fn round(agenda: &mut Agenda, now: Instant, vouched: bool, dead: &[u16]) -> usize {
        let due = agenda.take_due(now, vouched);
        for due in &due {
            agenda.note(due.clone(), outcome(dead.iter().all(|dead| probe(*dead) != *due)));
        }
        due.len()
    }

    #[test]
    fn the_first_pass_counts_at_once_and_later_changes_need_a_run() {
        let mut agenda = agenda([1], Instant::now());
        let step = |result| {
            agenda.note(probe(1), outcome(result == '+'));
            if agenda.verdict(&probe(1)) == Verdict::Healthy(None) { '+' } else { '-' }
        };
        assert_eq!("-+-+--++-+++".chars().map(step).collect::<String>(), "-++++------+");
    }

    #[test]
    fn a_stall_does_not_bring_checks_together() {
        let (start, millis) = (Instant::now(), Duration::from_millis);
        let next = [100, 1900, 7000].map(|due| next_due(start + millis(due), millis(2000), start + millis(7000)));
        assert_eq!(next, [8100, 7900, 9000].map(|due| start + millis(due)));
    }

    #[test]
    fn a_standby_checks_a_sample_and_yet_learns_of_a_failure_one_round_after_the_leader() {
        let start = Instant::now();
        let (mut leader, mut standby) = (agenda(1..=5000, start), agenda(1..=5000, start));
        for (index, dead) in [&[][..], &[], &[], &[7], &[7], &[7], &[7]].into_iter().enumerate() {
            let now = start + INTERVAL * index as u32;
            let vouched = standby.digest() == leader.digest();
            let checked = round(&mut standby, now, vouched, dead);
            assert_eq!(round(&mut leader, now, false, dead), 5000);
            assert!(if vouched && index > 0 { (125..=126).contains(&checked) } else { checked == 5000 }, "{checked}");
            assert!(vouched || index == 4, "round {index}");
            assert!(index < 5 || matches!(standby.verdict(&probe(7)), Verdict::Failed(_)));
        }
    }

    #[test]
    fn a_standby_comes_round_to_every_endpoint() {
        let start = Instant::now();
        let mut standby = agenda(1..=1000, start);
        round(&mut standby, start, false, &[]);
        let checked = (1..=8).flat_map(|index| {
            let due = standby.take_due(start + INTERVAL * index, true);
            due.iter().for_each(|probe| _ = standby.note(probe.clone(), outcome(true)));
            due
        });
        assert_eq!(checked.collect::<HashSet<_>>().len(), 1000);
    }

    #[test]
    fn a_probe_that_leaves_takes_its_finding_and_its_turn_along_even_while_it_runs() {
        let now = Instant::now();
        let (mut small, mut large) = (agenda([1], now), agenda([1, 2, 3], now));
        round(&mut small, now, false, &[]);
        for running in large.take_due(now, false).into_iter().filter(|it| *it != probe(3)) {
            large.note(running, outcome(true));
        }
        large.follow([probe(1)].into(), now);
        large.note(probe(3), outcome(true));
        assert_eq!(large.digest(), small.digest());
        assert_eq!(round(&mut large, now + INTERVAL, false, &[]), 1);
    }
}
