//! Kubernetes-style conditions, which every status has.

use crate::v1::Condition;
use crate::{Error, now};

pub const READY: &str = "Ready";

impl Condition {
    pub fn is_true(&self) -> bool {
        self.status == "True"
    }
}

pub trait Conditions {
    fn conditions(&self) -> &[Condition];
    fn conditions_mut(&mut self) -> &mut Vec<Condition>;

    fn condition(&self, name: &str) -> Option<&Condition> {
        self.conditions().iter().find(|condition| condition.r#type == name)
    }

    /// Setting what is there already changes nothing, not even the time.
    fn set_condition(&mut self, name: &str, generation: i64, holds: bool, reason: &str, message: &str) {
        let unchanged = self.condition(name).filter(|old| old.is_true() == holds);
        let condition = Condition {
            r#type: name.to_owned(),
            status: if holds { "True" } else { "False" }.to_owned(),
            reason: reason.to_owned(),
            message: message.to_owned(),
            observed_generation: generation,
            last_transition_time: unchanged.map_or_else(|| Some(now()), |old| old.last_transition_time),
        };
        match self.conditions_mut().iter_mut().find(|old| old.r#type == name) {
            Some(old) => *old = condition,
            None => self.conditions_mut().push(condition),
        }
    }

    /// True without an obstacle, else false with the obstacle's reason and message.
    fn report(&mut self, name: &str, generation: i64, obstacle: Option<&Error>) {
        match obstacle {
            None => self.set_condition(name, generation, true, name, ""),
            Some(error) => self.set_condition(name, generation, false, &error.reason, &error.to_string()),
        }
    }

    fn remove_condition(&mut self, name: &str) {
        self.conditions_mut().retain(|condition| condition.r#type != name);
    }
}
