//! `dev discard`: what `openstack port delete` and its like are to OpenStack.

use anyhow::Context;
use fairlead_proto::internal::{ListObjectsRequest, ObjectRef, ObjectType, host_service};
use fairlead_rpc::secrets::Secrets;
use fairlead_rpc::tls::Dialer;
use fairlead_rpc::{Channel, Client};

use super::folder::{Folder, HOST};
use crate::output;

/// Users come before what they use.
const TYPES: [ObjectType; 4] = [ObjectType::Server, ObjectType::Port, ObjectType::SecurityGroup, ObjectType::Network];

#[derive(clap::Args)]
pub struct Discard {
    /// As `fairlead doctor` prints them, in any order
    #[arg(required = true, value_name = "ID")]
    ids: Vec<String>,
    /// The host service's address [default: the dev stack's]
    #[arg(long, env = "FAIRLEAD_HOST", value_name = "ADDR", requires = "secrets")]
    host: Option<String>,
    /// The secrets of the installation that --host belongs to
    #[arg(long, env = "FAIRLEAD_SECRETS", value_name = "DIR")]
    secrets: Option<Secrets>,
}

impl Discard {
    /// Deletes nothing unless every id is known.
    pub async fn run(self) -> anyhow::Result<()> {
        let (address, secrets) = match self.host.zip(self.secrets) {
            Some(given) => given,
            None => {
                let folder = Folder::locate()?;
                (folder.settings()?.context("there is no dev stack")?.addresses(HOST), folder.secrets())
            }
        };
        let host = Client::new(Channel::new(&address, Dialer::service(&secrets)?));
        let mut found = Vec::new();
        for kind in TYPES {
            let all =
                host.call(host_service::LIST, &ListObjectsRequest { r#type: kind.into(), known_version: 0 }).await?;
            found.extend(all.objects.into_iter().filter(|it| self.ids.contains(&it.id)).map(|it| (kind, it)));
        }
        if let Some(id) = self.ids.iter().find(|&id| found.iter().all(|(_, object)| object.id != *id)) {
            anyhow::bail!("the host cloud has no object {id:?}");
        }
        for (kind, object) in found {
            let request = ObjectRef { r#type: kind.into(), id: object.id };
            host.in_project(&object.project).call(host_service::DELETE, &request).await?;
            output::print(format_args!("{kind:?} {:?} ({}) deleted", object.name, request.id))?;
        }
        Ok(())
    }
}
