//! Firewalls. `suite` runs on both clouds, and the others hold what only one of them can show.

mod host;
mod neutron;
mod site;
mod suite;
