//! The data plane on a balancer machine.
