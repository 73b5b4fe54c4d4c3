//! Servers, which run only the built-in images.

use fairlead_proto::{Error, Result, fields, internal};

use super::Draft;
use super::draft::{in_use, over_quota};

const MAX_PORTS: usize = 32;
const MAX_USER_DATA: usize = 65_535;
/// A Linux bridge takes 1,023 links.
const MAX_ATTACHED_PER_NETWORK: usize = 1000;

#[derive(Debug)]
pub(crate) struct Server {
    pub program: Program,
    pub user_data: String,
    /// Those that it was created with, so that an interface keeps its number when another is lost.
    pub ports: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Program {
    Agent,
    Echo,
    Idle,
}

impl Server {
    pub(super) fn parse(server: &internal::Server) -> Result<Self> {
        fields::at_most("portIds", server.port_ids.len(), MAX_PORTS)?;
        fields::at_most("userData", server.user_data.len(), MAX_USER_DATA)?;
        let program = match server.image.as_str() {
            "agent" => Program::Agent,
            "echo" => Program::Echo,
            "idle" => Program::Idle,
            other => {
                let message = format!("the host cloud has no image {other:?}, only agent, echo and idle");
                return Err(Error::invalid("image", message));
            }
        };
        Ok(Self { program, user_data: server.user_data.clone(), ports: server.port_ids.clone() })
    }
}

impl Draft {
    pub(super) fn admit_server(&mut self, server: &mut internal::Server) -> Result<()> {
        self.rewires = true;
        server.fault.clear();
        let ports = Server::parse(server)?.ports;
        if !server.server_group_id.is_empty() {
            return Err(super::unsupported(internal::ObjectType::ServerGroup));
        }
        let world = &self.world;
        for (index, id) in ports.iter().enumerate() {
            let network = &self.referred(&world.ports, "port", id)?.network;
            if let Some(server) = world.devices.get(id) {
                return Err(in_use("port", id, &world.servers[server].record));
            }
            if ports[..index].contains(id) {
                return Err(Error::invalid("portIds", format!("{id} is listed twice")));
            }
            let attached = world.devices.keys().chain(&ports[..index]).filter_map(|id| world.ports.get(id));
            if attached.filter(|port| port.network == *network).count() >= MAX_ATTACHED_PER_NETWORK {
                return Err(over_quota(format!("a network takes at most {MAX_ATTACHED_PER_NETWORK} interfaces")));
            }
        }
        Ok(())
    }
}
