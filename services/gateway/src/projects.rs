//! The kind `Project`. Its resources live in other services, so deleting one means asking them all.

use std::time::Duration;

use fairlead_proto::v1::{ListRequest, Metadata, Project, Token};
use fairlead_proto::{Conditions, Error, Kind, READY, Result, fields};
use fairlead_rpc::Caller;
use fairlead_store::{Admission, Key, Next, Reconciler, Rules, Stored, Task, Tx};
use prost::Message;

use crate::Gateway;

const MAX_CLOUDS: usize = 32;
const MAX_CLOUD_NAME: usize = 128;
const NAMED_HOLDINGS: usize = 10;

pub(crate) struct Projects;

impl Stored for Projects {
    type Kind = Project;
}

impl Rules for Projects {
    fn admit(_: &mut Tx<'_>, admission: &mut Admission<'_, Project>, new: &mut Project) -> Result<()> {
        let clouds = &new.spec.clouds;
        fields::at_most("spec.clouds", clouds.len(), MAX_CLOUDS)?;
        for (index, cloud) in clouds.iter().enumerate() {
            let field = format!("spec.clouds[{index}]");
            fields::at_most(&field, cloud.len(), MAX_CLOUD_NAME)?;
            // The list travels in a header, with commas between.
            if cloud.is_empty() || !cloud.bytes().all(|byte| byte.is_ascii_graphic() && byte != b',') {
                return Err(Error::invalid(field, format!("{cloud:?} is not ASCII without spaces and commas")));
            }
            if clouds[..index].contains(cloud) {
                return Err(Error::invalid(field, format!("{cloud:?} is listed twice")));
            }
        }
        let generation = admission.old.map_or(1, |old| old.metadata.generation + i64::from(old.spec != new.spec));
        new.status.report(READY, generation, None);
        Ok(())
    }
}

/// What the pages of all kinds have in common.
#[derive(Message)]
struct AnyPage {
    #[prost(message, repeated, tag = "1")]
    items: Vec<AnyResource>,
}

#[derive(Message)]
struct AnyResource {
    #[prost(message, required, tag = "1")]
    metadata: Metadata,
}

impl Gateway {
    /// The first few of each kind that the project holds, but for tokens, which go with it.
    async fn holdings(&self, project: &str) -> Result<Vec<(&str, Metadata)>> {
        let request = ListRequest { page_size: NAMED_HOLDINGS as u32, ..ListRequest::default() }.encode_to_vec();
        let mut holdings = Vec::new();
        for route in self.routes.all().into_iter().filter(|route| route.method.name() == "List") {
            let kind = route.kind.as_ref().filter(|kind| !kind.global && kind.message.name() != Token::KIND);
            let Some(kind) = kind else { continue };
            let page = self.backends.call(route, &Caller::service(project), &request).await?;
            let page = AnyPage::decode(page).map_err(Error::internal)?;
            holdings.extend(page.items.into_iter().map(|item| (kind.message.name(), item.metadata)));
        }
        Ok(holdings)
    }
}

fn not_empty(project: &str, holdings: &[(&str, Metadata)]) -> Error {
    let names: Vec<_> = holdings.iter().take(NAMED_HOLDINGS).map(|(kind, it)| format!("{kind}/{}", it.name)).collect();
    Error::blocked("NotEmpty", format!("project {project:?} still holds {}", names.join(", ")))
}

impl Reconciler for &'static Gateway {
    type Kind = Project;

    async fn reconcile(&self, _: &Task<Project>) -> Result<Next> {
        Ok(Next::Done)
    }

    async fn clean_up(&self, task: &Task<Project>) -> Result<Next> {
        let name = task.resource.name().to_owned();
        let holdings = self.holdings(&name).await?;
        if !holdings.is_empty() {
            task.report_ready(Some(not_empty(&name, &holdings))).await?;
            return Ok(Next::After(Duration::from_secs(1)));
        }
        let remove_tokens = move |tx: &mut Tx<'_>| {
            let tokens: Vec<_> = tx.view().list::<Token>(&name).map(Key::of).collect();
            tokens.iter().for_each(|token| tx.remove(token));
            Ok(Next::Done)
        };
        task.write(remove_tokens).await
    }
}
