//! The `fairlead-agent` program.

fn main() {}
