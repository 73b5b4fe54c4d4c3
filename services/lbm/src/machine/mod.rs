//! The Machine kind: a server with its ports and trunks.

mod admit;
mod execute;
mod plan;

pub(crate) use admit::Machines;
pub(crate) use execute::MachineReconciler;
