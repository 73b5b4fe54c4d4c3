//! The kind `Project`. Its resources live in other services, so deleting one means asking them all.

use std::time::Duration;

use fairlead_proto::v1::{DeleteRequest, ListRequest, Metadata, Project, Token};
use fairlead_proto::{AnyResource, Error, KINDS, Kind, KindInfo, ListResponse, Result, SERVICE_OWNER, fields};
use fairlead_rpc::Caller;
use fairlead_store::{Admission, Key, Next, Reconciler, Rules, Stored, Task, Tx};
use prost::Message;

use crate::Gateway;
use crate::frames::Framed;
use crate::limits::DEADLINE;

const MAX_CLOUDS: usize = 32;
const MAX_CLOUD_NAME: usize = 128;
const NAMED_HOLDINGS: usize = 10;
/// For writes that another replica let in just before the deletion to land, and so be seen.
const GRACE: Duration = Duration::from_secs(2);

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
        admission.make_ready(new);
        Ok(())
    }
}

impl Gateway {
    /// The first few of each kind that the project holds, but for tokens, which go with it.
    async fn holdings(&self, project: &str) -> Result<Vec<(&'static str, Metadata)>> {
        let request = ListRequest { page_size: NAMED_HOLDINGS as u32, ..ListRequest::default() };
        let (request, caller) = (Framed::new(&request.encode_to_vec()), Caller::service(project));
        let mut holdings = Vec::new();
        for kind in KINDS.iter() {
            if !kind.options.global && kind.name() != Token::KIND {
                let page = self.backends.call(self.routes.find(kind.list().path)?, &caller, request.clone()).await?;
                let page = ListResponse::<AnyResource>::decode(page.message()).map_err(Error::internal)?;
                holdings.extend(page.items.into_iter().map(|item| (kind.name(), item.metadata)));
            }
        }
        Ok(holdings)
    }

    /// A deletion cannot be taken back, so one that would wait for ever is refused. What is on its way out is waited for.
    pub(crate) async fn check_deletion(&self, request: &[u8]) -> Result<()> {
        let DeleteRequest { name, .. } = Message::decode(request).map_err(|error| Error::invalid("", error))?;
        fields::name("name", &name)?;
        let mut holdings = self.holdings(&name).await?;
        holdings.retain(|(kind, it)| {
            let made_by_user =
                KindInfo::find(kind).is_some_and(|it| it.writable) && !it.owner.starts_with(SERVICE_OWNER);
            made_by_user && it.delete_time.is_none()
        });
        if holdings.is_empty() { Ok(()) } else { Err(not_empty(&name, &holdings)) }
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
        let grace = if self.limits.calls_in_flight(&name) > 0 { DEADLINE } else { GRACE };
        if fairlead_proto::age(task.resource.metadata.delete_time).is_some_and(|waited| waited < grace) {
            return Ok(Next::After(GRACE / 8));
        }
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
