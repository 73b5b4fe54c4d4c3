//! Rules as sets of packets, and all that can be worked out about them with no store and no cloud.

mod coverage;
mod merge;
pub mod plan;
#[cfg(test)]
mod properties;
mod rule;
pub mod spec;
pub mod wire;

pub use coverage::Coverage;
pub use merge::merge;
pub use rule::{Direction, Family, Peer, Protocol, Rule, Span};
