//! Which group carries a frontend. A frontend stays where it is for as long as the group fits it.

use fairlead_proto::Kind;
use fairlead_proto::internal::Frontend;
use fairlead_proto::v1::{Infrastructure, MachineGroup, MachineGroupSpec};
use fairlead_store::{Key, View};

use super::topology::Crew;

/// Groups follow this, so that a balancer finds those of its share key.
pub fn share_topic(project: &str, key: &str) -> Key {
    Key::topic("Share", project, key)
}

#[derive(Debug, PartialEq)]
pub enum Placement {
    /// The group that it is on, or on its way to.
    Join(String),
    /// It is alone on this group, which is to take its infrastructure and roll.
    Remake(String),
    Found,
}

/// `room` is how many address pairs a machine has for frontends, and `pairs` how many this one takes.
pub fn choose(view: &View, frontend: &Frontend, wanted: &Infrastructure, pairs: u32, room: u32) -> Placement {
    let project = frontend.project();
    let crew = |name: &str| Crew::find(view, project, name).filter(|crew| !crew.group.is_deleting());
    let others = |crew: &Crew<'_>| -> Vec<u32> {
        crew.frontends().filter(|other| other.name() != frontend.name()).map(|other| other.status.pairs).collect()
    };
    let held = [&frontend.status.group, &frontend.status.next_group].map(|name| crew(name));
    if let Some(crew) = held.iter().flatten().find(|crew| crew.infrastructure == wanted) {
        return Placement::Join(crew.group.name().to_owned());
    }
    let shared = view.linked::<MachineGroup>(&share_topic(project, &wanted.share));
    let mut fitting = shared.filter(|group| group.spec.infrastructure.as_ref() == Some(wanted));
    let has_room =
        |group: &&MachineGroup| crew(group.name()).is_some_and(|it| others(&it).iter().sum::<u32>() + pairs <= room);
    match (fitting.find(has_room), held.iter().flatten().find(|crew| others(crew).is_empty())) {
        (Some(group), _) => Placement::Join(group.name().to_owned()),
        (None, Some(crew)) => Placement::Remake(crew.group.name().to_owned()),
        (None, None) => Placement::Found,
    }
}

/// Its balancer's name, or the key of its shared address.
pub fn purpose(frontend: &Frontend) -> &str {
    frontend.name().split_once('.').map_or("", |(_, name)| name)
}

/// A name that says what the group is for, and is short enough for its machines' host names.
pub fn new_group(view: &View, frontend: &Frontend, spec: MachineGroupSpec) -> MachineGroup {
    let share = spec.infrastructure.as_ref().map(|it| it.share.as_str()).filter(|share| !share.is_empty());
    let stem = format!("{:.40}", share.unwrap_or(purpose(frontend))).replace('.', "-");
    MachineGroup::new(free_name::<MachineGroup>(view, frontend.project(), &stem), spec).in_project(frontend.project())
}

pub fn free_name<K: Kind>(view: &View, project: &str, stem: &str) -> String {
    let names = std::iter::repeat_with(|| format!("{stem}-{}", fairlead_rpc::secrets::random_word(5).to_lowercase()));
    names.into_iter().find(|name| view.find::<K>(project, name).is_none()).expect("the supply of names is endless")
}
