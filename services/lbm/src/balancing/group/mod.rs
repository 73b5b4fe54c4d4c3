//! The MachineGroup kind: keeps the machines that its frontends are on, and all that those need.

mod equipment;
mod members;
mod plan;
mod status;

use std::time::Duration;

use fairlead_proto::internal::Member;
use fairlead_proto::v1::{Machine, MachineGroup, Network};
use fairlead_proto::{Error, Kind, Result};
use fairlead_rpc::telemetry::metrics::Label;
use fairlead_store::{Change, Key, Link, Next, Reconciler, Stored, Task, Tx, View};

use self::equipment::Equipment;
use self::members::Work;
pub use self::members::{Members, record};
use self::status::Assessment;
use super::fence::Wanted;
use super::metrics::FAILOVERS;
use super::topology::{self, Crew};
use super::{Balancing, LOOK_AGAIN, obstacle, placement};

/// The pause after a failure that leaves the group Ready.
const RETRY: Duration = Duration::from_secs(5);

pub struct Groups(pub Balancing);

impl Stored for Groups {
    type Kind = MachineGroup;

    fn links(group: &MachineGroup) -> Vec<Link> {
        let (project, infrastructure) = (group.project(), group.spec.infrastructure.iter());
        let named = infrastructure.clone().flat_map(|it| &it.networks).map(|it| &it.network);
        let networks = named.chain(group.status.networks.iter().map(|it| &it.network));
        let shared = infrastructure.filter(|it| !it.share.is_empty());
        let networks = networks.map(|name| Link::uses(Key::new::<Network>(project, name)));
        networks.chain(shared.map(|it| Link::follows(placement::share_topic(project, &it.share)))).collect()
    }
}

fn crew<'a>(view: &'a View, key: &Key) -> Result<Crew<'a>> {
    Crew::find(view, key.project(), key.name()).ok_or_else(|| Error::unavailable("the group is gone"))
}

impl Reconciler for Groups {
    type Kind = MachineGroup;

    async fn reconcile(&self, task: &Task<MachineGroup>) -> Result<Next> {
        let (view, key) = (task.view(), task.key.clone());
        let present = crew(&view, &key)?;
        if present.frontends().next().is_none() {
            let write = task.write(move |tx| {
                if crew(tx.view(), &key)?.frontends().next().is_none() {
                    tx.delete::<MachineGroup>(key.project(), key.name());
                }
                Ok(Next::After(LOOK_AGAIN))
            });
            return write.await;
        }

        // The firewall service may be down, and machines must be replaced all the same.
        let (fenced, manned) = tokio::join!(self.fence(task), self.man(task));
        let view = task.view();
        let failure = manned.and(fenced);
        let resources = obstacle::worst([failure.clone(), self.0.fences.stands(&task.resource)]);
        let assessment = Assessment::of(&crew(&view, &key)?, resources);

        let labels = [Label::new("project", key.project().to_owned()), Label::new("group", key.name().to_owned())];
        let (waiting, failed_over) = (assessment.waiting, assessment.is_failover(&task.resource.status));
        task.update_status(move |status, generation| assessment.write(status, generation)).await?;
        FAILOVERS.add(failed_over.into(), &labels);
        match failure {
            Err(error) if !task.resource.is_ready() => Err(error),
            Err(_) => Ok(Next::After(RETRY)),
            Ok(()) => Ok(if waiting { Next::After(LOOK_AGAIN) } else { Next::Done }),
        }
    }

    async fn clean_up(&self, task: &Task<MachineGroup>) -> Result<Next> {
        let (view, key) = (task.view(), task.key.clone());
        let (context, leaving) = (&self.0.context, crew(&view, &key)?);
        if leaving.seats.iter().any(|seat| !seat.machine.is_deleting()) {
            let names: Vec<_> = leaving.seats.iter().map(|seat| seat.name().to_owned()).collect();
            let write = task.write(move |tx| {
                names.iter().for_each(|name| tx.delete::<Machine>(key.project(), name));
                Ok(Next::After(LOOK_AGAIN))
            });
            return write.await;
        }
        if let Some(seat) = leaving.seats.first() {
            return obstacle::await_removal(seat.machine);
        }
        if let Some(cloud) = context.clouds.open_for_clean_up(&leaving.infrastructure.cloud, task)? {
            Equipment { context, task, cloud: &cloud }.release_all().await?;
        }
        if !self.0.fences.remove(&task.resource).await? {
            return Ok(Next::After(LOOK_AGAIN));
        }
        let members: Vec<_> = view.linked::<Member>(&key).map(Key::of).collect();
        let write = task.write(move |tx| {
            members.iter().for_each(|member| tx.remove(member));
            Ok(Next::Done)
        });
        write.await
    }

    fn wakes(&self, change: &Change, view: &View) -> Vec<Key> {
        // Its own changes wake it already, unless it made them.
        topology::groups_changed(change, view).into_iter().filter(|group| *group != change.key).collect()
    }

    fn removed(tx: &mut Tx<'_>, resource: &MachineGroup) {
        crate::tombstones::leave(tx, resource);
    }
}

impl Groups {
    async fn fence(&self, task: &Task<MachineGroup>) -> Result<()> {
        let wanted = Wanted::of(&crew(&task.view(), &task.key)?);
        self.0.fences.raise(&task.resource, wanted).await
    }

    async fn man(&self, task: &Task<MachineGroup>) -> Result<()> {
        let (context, view) = (&self.0.context, task.view());
        let infrastructure = crew(&view, &task.key)?.infrastructure;
        let cloud = context.clouds.open(&infrastructure.cloud, task.project())?;
        let equipment = Equipment { context, task, cloud: &cloud };
        let equipped = match members::check_template(context, &task.resource) {
            Ok(()) => equipment.ensure(&infrastructure.server_group_policy).await,
            lacking => lacking,
        };

        let (key, generation, ready) = (task.key.clone(), task.resource.metadata.generation, equipped.is_ok());
        let work = move |view: &View| {
            let crew = crew(view, &key)?;
            Result::<_>::Ok(Work::of(&crew, ready && crew.group.metadata.generation == generation))
        };
        if !work(&task.view())?.is_empty() {
            let key = task.key.clone();
            task.write(move |tx| work(tx.view())?.write(tx, key.project(), key.name())).await?;
        }
        equipped?;
        equipment.shed(&crew(&task.view(), &task.key)?).await
    }
}
