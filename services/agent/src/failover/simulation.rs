//! Elections among simulated machines.
