//! One pass over a Firewall: its group, its rules, its targets, and the status of all who have a part in it.

use std::sync::Arc;
use std::time::Duration;

use fairlead_cloud::{Claims, ObjectExt, ProjectCloud, object};
use fairlead_proto::internal::object::Body;
use fairlead_proto::internal::{Object, ObjectType, SecurityGroup};
use fairlead_proto::v1::{Firewall, FirewallRule};
use fairlead_proto::{Code, Conditions, Error, Kind, READY, Result};
use fairlead_store::{Change, Key, Next, Reconciler, Task, View};

use crate::kinds::{members_of, rules_of};
use crate::report::{self, IN_SYNC, Standing};
use crate::rules::plan::{Held, Plan, Step};
use crate::rules::wire;
use crate::wanted::Wanted;
use crate::{Service, targets};

const SLOT: &str = "group";
/// A raised quota or a new permission sends no word.
const RETRY: Duration = Duration::from_secs(10);

impl Reconciler for Service {
    type Kind = Firewall;

    async fn reconcile(&self, task: &Task<Firewall>) -> Result<Next> {
        let next = self.enforce(task).await?;
        let Some(waited) = fairlead_proto::age(task.resource.metadata.delete_time) else { return Ok(next) };
        // A port that leaves sends no word. The longer a deletion has waited, the less often it looks.
        let longest = if self.cloud(&task.resource)?.is_host() { Duration::from_secs(1) } else { RETRY };
        Ok(Next::After((waited / 4).clamp(Duration::from_millis(50), longest)))
    }

    async fn outside_users(&self, task: &Task<Firewall>) -> Result<Vec<String>> {
        let status = &task.resource.status;
        if status.id.is_empty() {
            return Ok(Vec::new());
        }
        let ports = self.cloud(&task.resource)?.list_within(ObjectType::Port, Duration::ZERO).await?;
        let uses = |port: &&Arc<Object>| targets::has_group(port, &status.id) && !status.ports.contains(&port.id);
        let mut users: Vec<_> = ports.iter().filter(uses).map(|port| targets::describe(port)).collect();
        users.sort();
        Ok(users)
    }

    async fn clean_up(&self, task: &Task<Firewall>) -> Result<Next> {
        if Claims::exist(&task.view(), &task.resource.metadata.uid) {
            self.delete_group(task).await?;
        }
        let firewall = task.resource.clone();
        task.write(move |tx| {
            let (project, name) = (firewall.project(), firewall.name());
            tx.update(project, name, |firewall: &mut Firewall| firewall.status.id.clear());
            let missing = Error::blocked("Missing", Error::not_found(Firewall::KIND, name));
            let reports = report::without_group(tx.view().linked(&rules_of(project, name)), &missing, true);
            report::write(tx, &reports);
            Ok(Next::Done)
        })
        .await
    }

    fn wakes(&self, change: &Change, view: &View) -> Vec<Key> {
        let firewall_of = |rule: &FirewallRule| Key::new::<Firewall>(rule.project(), &rule.spec.firewall);
        if let Some(rule) = change.after::<FirewallRule>() {
            let version = |rule: &FirewallRule| (rule.metadata.generation, rule.is_deleting());
            let edited = change.before().map(version) != Some(version(rule));
            return edited.then(|| firewall_of(rule)).into_iter().collect();
        }
        let as_peer = |firewall: &Firewall| (firewall.status.id.clone(), firewall.is("Deleting"));
        if change.before().map(as_peer) == change.after().map(as_peer) {
            return Vec::new();
        }
        let members = members_of(change.key.project(), change.key.name());
        view.linked::<Firewall>(&members).map(Key::of).chain(view.linked(&members).map(firewall_of)).collect()
    }
}

impl Service {
    pub(crate) fn cloud(&self, firewall: &Firewall) -> Result<ProjectCloud> {
        self.clouds.open(&firewall.spec.cloud, firewall.project())
    }

    async fn delete_group(&self, task: &Task<Firewall>) -> Result<()> {
        let cloud = self.cloud(&task.resource)?;
        targets::detach_all(task, &cloud).await?;
        if let Err(error) = cloud.release(task, SLOT).await {
            // A port has joined at the last moment, or is one that this project cannot see.
            let group = cloud.get(ObjectType::SecurityGroup, &task.resource.status.id).await;
            if let Ok(Some(group)) = group {
                sync_rules(task, &cloud, group).await?;
            }
            return Err(error);
        }
        Ok(())
    }

    async fn enforce(&self, task: &Task<Firewall>) -> Result<Next> {
        let firewall = &*task.resource;
        let synced = async {
            let cloud = self.cloud(firewall)?;
            // Neutron keeps the name "default" for itself, and takes no more than 255 characters.
            let mut name = format!("fairlead-{}-{}", firewall.project(), firewall.name());
            name.truncate(255);
            let group = cloud.ensure(task, SLOT, &object(name, Body::SecurityGroup(SecurityGroup::default()))).await?;
            Ok((group.id.clone(), sync_rules(task, &cloud, group).await?, cloud))
        };
        let (id, Synced { rules, own, gap }, cloud) = match synced.await {
            Ok(synced) => synced,
            Err(error) => {
                let view = task.view();
                let parts = view.linked(&rules_of(firewall.project(), firewall.name()));
                report::send(task, report::without_group(parts, &error, firewall.status.id.is_empty())).await?;
                return Err(error);
            }
        };

        // Only now may ports join: a new group lets them send anything.
        let attached = targets::sync(task, &cloud, &self.clouds, &id).await;
        let next = if gap.is_some() { Next::After(RETRY) } else { Next::Done };
        let attaching = attached.is_ok();
        task.update_status(move |status, generation| {
            (status.id, status.rules) = (id.clone(), rules);
            if attaching {
                status.report(READY, generation, own.as_ref());
            }
            status.report(IN_SYNC, generation, gap.as_ref());
        })
        .await?;
        attached.map(|()| next)
    }
}

struct Synced {
    rules: u32,
    /// What keeps the Firewall's own spec from being in force.
    own: Option<Error>,
    /// What keeps the group from being the sum of all.
    gap: Option<Error>,
}

/// Carries out the plan, and reports to the FirewallRules.
async fn sync_rules(task: &Task<Firewall>, cloud: &ProjectCloud, group: Arc<Object>) -> Result<Synced> {
    let (view, id) = (task.view(), group.id.as_str());
    let wanted = Wanted::new(&view, &task.resource, id);
    let read = |group: &Object| -> Vec<Held> { wire::read(&group.security_group().rules, &wanted.groups) };
    let (mut plan, mut held) = (Plan::new(&wanted.rules), read(&group));
    while let Some(step) = plan.next(&held) {
        let written = match &step {
            Step::Add(rules) => {
                let rules: Vec<_> = rules.iter().map(|rule| wire::write(rule, &wanted.groups)).collect();
                cloud.add_rules(id, &rules).await
            }
            Step::Remove(ids) => cloud.remove_rules(id, ids).await,
        };
        match (&step, &written) {
            (Step::Add(rules), Ok(_)) => tracing::info!(count = rules.len(), first = %rules[0], "added rules"),
            (Step::Remove(ids), Ok(_)) => tracing::info!(count = ids.len(), first = ids[0], "removed rules"),
            (_, Err(error)) => tracing::debug!(%error, "the cloud refused a change of rules"),
        }
        held = match &written {
            Ok(group) => read(group),
            Err(error) if error.is_transient() || error.code == Code::Internal => return Err(error.clone()),
            Err(_) => {
                let gone = || Error::unavailable(format!("security group {id} has vanished"));
                read(&*cloud.get(ObjectType::SecurityGroup, id).await?.ok_or_else(gone)?)
            }
        };
        plan.learn(step, written.err(), &held)?;
    }
    let standing = Standing::new(&view, &wanted, &plan, &held, id);
    report::send(task, standing.reports()).await?;
    Ok(Synced { rules: held.len() as u32, own: standing.own(), gap: standing.gap() })
}
