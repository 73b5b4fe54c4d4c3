//! Brings a machine's ports, trunks and server about, in that order, and takes them away in the reverse.

use std::time::{Duration, SystemTime};

use fairlead_cloud::{Held, ObjectExt, ProjectCloud, object};
use fairlead_proto::internal::object::Body;
use fairlead_proto::internal::{Object, ObjectType, Server, ServerState, Subport, Trunk};
use fairlead_proto::v1::{Machine, MachineStatus, PortSpec, PortStatus, SubportSpec};
use fairlead_proto::{Conditions, Error, Kind, READY, Result, age};
use fairlead_store::{Next, Reconciler, Task, Tx};
use futures::future::join_all;

use super::plan::{self, SERVER_SLOT, Step};
use crate::context::Context;
use crate::ports::{self, PortRequest};
use crate::{balancing, firewalls};

const PORT_GONE: &str = "PortGone";

pub(crate) struct MachineReconciler(pub(crate) Context);

impl Reconciler for MachineReconciler {
    type Kind = Machine;

    async fn reconcile(&self, task: &Task<Machine>) -> Result<Next> {
        let (context, machine) = (&self.0, &*task.resource);
        let cloud = context.clouds.open(&machine.spec.cloud, task.project())?;
        if machine.spec.ports.iter().any(|port| plan::is_trunked(&machine.spec, port)) {
            cloud.require(ObjectType::Trunk).await?;
        }
        let server = cloud.held(task, SERVER_SLOT).await?;
        let in_doubt = cloud.is_in_doubt(task, SERVER_SLOT);
        let contested = in_doubt && plan::has_just_booted(&machine.status, &server);
        if contested {
            // A twin takes the ports along when it goes, so it must be gone before this server counts as whole.
            cloud.remove_surplus(task, SERVER_SLOT).await?;
            cloud.list_within(ObjectType::Port, Duration::ZERO).await?;
        }
        let pass = Pass { context, task, machine, cloud: &cloud, contested };
        let ports: Vec<_> = (0..machine.spec.ports.len()).map(|index| pass.interface(index, &server)).collect();
        let (ports, obstacle) = pass.gather(join_all(ports).await);

        if let Some(obstacle) = obstacle {
            let had_twin = obstacle.reason == PORT_GONE && in_doubt;
            if had_twin && plan::is_disposable(machine, &server) {
                return cloud.release(task, SERVER_SLOT).await.map(|()| Next::After(Duration::ZERO));
            }
            pass.report(&ports, &server, Some(obstacle.clone())).await?;
            return Err(obstacle);
        }
        cloud.release_where(task, |slot| plan::is_dropped(&machine.spec, slot)).await?;
        let next = pass.server(&ports, server).await?;
        firewalls::tidy(context, &task.view(), task.project(), cloud.name(), false).await?;
        Ok(next)
    }

    async fn clean_up(&self, task: &Task<Machine>) -> Result<Next> {
        let (context, spec) = (&self.0, &task.resource.spec);
        let Some(cloud) = context.clouds.open_for_clean_up(&spec.cloud, task)? else { return Ok(Next::Done) };
        cloud.release_where(task, |_| true).await?;
        for (index, _) in spec.ports.iter().enumerate().filter(|(_, port)| cloud.is_host() || !port.pool.is_empty()) {
            ports::release(context, task, &cloud, &plan::port_slot(index)).await?;
        }
        let fallback = firewalls::fallback(&spec.cloud);
        let used = spec.ports.iter().any(|port| plan::firewalls(spec, port).contains(&fallback));
        let going = firewalls::tidy(context, &task.view(), task.project(), &spec.cloud, used).await?;
        // Wait for it a little, so that `delete --wait` ends with nothing left. Others' ports can hold it up for long.
        let patient = age(task.resource.metadata.delete_time).is_some_and(|it| it < Duration::from_secs(30));
        Ok(if going && patient { Next::After(Duration::from_millis(250)) } else { Next::Done })
    }

    fn removed(tx: &mut Tx<'_>, resource: &Machine) {
        crate::tombstones::leave(tx, resource);
    }
}

struct Pass<'a> {
    context: &'a Context,
    task: &'a Task<Machine>,
    machine: &'a Machine,
    cloud: &'a ProjectCloud,
    /// The server has just booted, and may have had a twin.
    contested: bool,
}

/// A port as it is now, and why it is not yet as wanted.
type Outcome = Result<(PortStatus, Option<Error>)>;

impl Pass<'_> {
    /// A port that could not be looked at keeps its last status.
    fn gather(&self, outcomes: Vec<Outcome>) -> (Vec<PortStatus>, Option<Error>) {
        let (mut ports, mut obstacles) = (Vec::new(), Vec::new());
        for (index, outcome) in outcomes.into_iter().enumerate() {
            let last = || self.machine.status.ports.get(index).cloned().unwrap_or_default();
            let (port, obstacle) = outcome.unwrap_or_else(|error| (last(), Some(error)));
            ports.push(port);
            obstacles.extend(obstacle.map(|error| error.at(format_args!("spec.ports[{index}]"))));
        }
        if ports.iter().all(|it| it.id.is_empty()) {
            ports.clear();
        }
        (ports, obstacles.into_iter().min_by_key(Error::is_transient))
    }

    /// A port of the spec with its trunk and subports.
    async fn interface(&self, index: usize, server: &Held) -> Outcome {
        let (spec, name) = (&self.machine.spec.ports[index], plan::port_name(self.machine, index));
        let slot = plan::port_slot(index);
        if let Held::Is(server) = server {
            self.check_attached(&slot, server).await?;
        }
        let subports: Vec<_> = spec.subports.iter().map(|it| self.subport(index, &name, it)).collect();
        let (parent, subports) = tokio::join!(self.port(&slot, &name, spec), join_all(subports));
        let (mut status, mut obstacle) = parent?;
        if !plan::is_trunked(&self.machine.spec, spec) {
            return Ok((status, obstacle));
        }

        let mut trunk = Trunk { port_id: status.id.clone(), subports: Vec::new() };
        for (subport, outcome) in spec.subports.iter().zip(subports) {
            let (port, lacking) = outcome?;
            trunk.subports.push(Subport { port_id: port.id.clone(), vlan: subport.vlan });
            status.subports.push(port);
            obstacle = obstacle.or(lacking);
        }
        let wanted = Object { tags: spec.tags.clone(), ..object(name, Body::Trunk(trunk)) };
        status.trunk_id = self.cloud.ensure(self.task, &plan::trunk_slot(index), &wanted).await?.id.clone();
        Ok((status, obstacle))
    }

    /// A new port would not give a guest its interface back, so a lost one is only reported.
    async fn check_attached(&self, slot: &str, server: &Object) -> Result<()> {
        // Until it has run, the cloud may not have got to attaching its ports.
        let has_run = self.contested || plan::has_run(&self.machine.status, server);
        let (id, fate) = match self.cloud.held(self.task, slot).await? {
            Held::Gone(id) => (id, "deleted"),
            Held::Is(port) if has_run && port.port().device_id != server.id => {
                let fresh = self.cloud.fetch(ObjectType::Port, &port.id).await?;
                // A server that is stopped or on its way out may rightly be without its ports.
                let needs_it =
                    async || {
                        let server = self.cloud.fetch(ObjectType::Server, &server.id).await?;
                        Ok::<_, Error>(server.is_some_and(|it| {
                            matches!(it.server().state(), ServerState::Running | ServerState::Failed)
                        }))
                    };
                if fresh.is_none_or(|it| it.port().device_id == server.id) || !needs_it().await? {
                    return Ok(());
                }
                (port.id.clone(), "detached")
            }
            _ => return Ok(()),
        };
        let message = format!("port {id} was {fate} in the cloud: delete the machine and apply it again");
        Err(Error::blocked(PORT_GONE, message))
    }

    async fn subport(&self, index: usize, parent_name: &str, subport: &SubportSpec) -> Outcome {
        let PortSpec { tags, port_security, firewalls, .. } = self.machine.spec.ports[index].clone();
        let SubportSpec { network, vlan, addresses } = subport.clone();
        let spec = PortSpec { network, addresses, tags, port_security, firewalls, ..PortSpec::default() };
        self.port(&plan::subport_slot(index, vlan), &format!("{parent_name}-{vlan}"), &spec).await
    }

    async fn port(&self, slot: &str, name: &str, spec: &PortSpec) -> Outcome {
        let Self { context, task, cloud, .. } = *self;
        let present = match cloud.held(task, slot).await? {
            Held::Is(port) => Some(port.port().security_group_ids.clone()),
            _ => None,
        };
        let names = plan::firewalls(&self.machine.spec, spec);
        let groups = firewalls::groups(context, self.machine, &names, present.as_deref().unwrap_or(&[])).await;
        if let (None, Some(obstacle)) = (&present, &groups.obstacle) {
            return Err(obstacle.clone());
        }
        let request = PortRequest { slot, name, spec, families: &[], security_group_ids: &groups.ids };
        Ok((ports::status(&*ports::ensure(context, task, cloud, request).await?), groups.obstacle))
    }

    async fn server(&self, ports: &[PortStatus], held: Held) -> Result<Next> {
        let Self { task, machine, cloud, .. } = *self;
        let step = plan::step(machine, &machine.status, &held, SystemTime::now());
        if step == Step::Retry {
            cloud.release(task, SERVER_SLOT).await?;
        }
        let held = match held {
            _ if matches!(step, Step::Create | Step::Retry) => {
                let made = ports.to_vec();
                task.update_status(move |status, _| status.ports.clone_from(&made)).await?;
                Held::Is(cloud.ensure(task, SERVER_SLOT, &self.wanted_server(ports).await?).await?)
            }
            Held::Is(server) if server.server().state() == ServerState::Running => {
                let wanted = Object { tags: machine.spec.tags.clone(), ..Object::clone(&server) };
                Held::Is(cloud.update(&server, &wanted).await?)
            }
            held => held,
        };
        self.report(ports, &held, None).await?;
        let stored = task.view().get::<Machine>(task.project(), machine.name());
        Ok(match stored.map(|stored| plan::step(machine, &stored.status, &held, SystemTime::now())) {
            Some(Step::RetryAfter(pause)) => Next::After(pause),
            Some(Step::Retry) => Next::After(Duration::ZERO),
            _ => Next::Done,
        })
    }

    async fn wanted_server(&self, ports: &[PortStatus]) -> Result<Object> {
        let spec = self.machine.spec.clone();
        let server_group_id = match spec.server_group.as_str() {
            "" => String::new(),
            name => self.cloud.find(ObjectType::ServerGroup, name).await?.id.clone(),
        };
        let volume = spec.boot_volume.unwrap_or_default();
        let server = Server {
            image: spec.image,
            flavor: spec.flavor,
            zone: spec.zone,
            key_pair: spec.key_pair,
            user_data: balancing::user_data(self.context, self.machine, ports).await?.unwrap_or(spec.user_data),
            metadata: spec.metadata,
            server_group_id,
            volume_gib: volume.size_gib,
            volume_type: volume.r#type,
            port_ids: ports.iter().map(|it| it.id.clone()).collect(),
            ..Server::default()
        };
        Ok(Object { tags: spec.tags, ..object(self.machine.name(), Body::Server(server)) })
    }

    /// With an obstacle, `Ready` is left to the store, which knows when silence should not change it.
    async fn report(&self, ports: &[PortStatus], server: &Held, obstacle: Option<Error>) -> Result<()> {
        let (ports, server, now) = (ports.to_vec(), server.clone(), fairlead_proto::now());
        let edit = move |status: &mut MachineStatus, generation| {
            status.ports.clone_from(&ports);
            let trouble = plan::observe(status, generation, &server, now);
            match &obstacle {
                None => status.report(READY, generation, trouble.as_ref()),
                Some(obstacle) if obstacle.reason == PORT_GONE => "Failed".clone_into(&mut status.state),
                Some(_) => {}
            }
        };
        self.task.update_status(edit).await
    }
}
