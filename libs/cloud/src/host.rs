//! The client of the host cloud, which serves our messages as they are.

use async_trait::async_trait;
use fairlead_proto::internal::{
    AddRulesRequest, ListObjectsRequest, Object, ObjectRef, ObjectType, RemoveRulesRequest, SecurityRule, host_service,
};
use fairlead_proto::v1::{DiagnoseRequest, Finding, system_service};
use fairlead_proto::{Code, Result};
use fairlead_rpc::Client;

use crate::{Cloud, Listing, ObjectExt};

pub struct HostCloud(pub Client);

fn unless_gone<T>(reply: Result<T>) -> Result<Option<T>> {
    match reply {
        Err(error) if error.code == Code::NotFound => Ok(None),
        reply => reply.map(Some),
    }
}

#[async_trait]
impl Cloud for HostCloud {
    async fn supports(&self, kind: ObjectType) -> Result<bool> {
        Ok(matches!(kind, ObjectType::Network | ObjectType::Port | ObjectType::Server | ObjectType::SecurityGroup))
    }

    async fn list(&self, kind: ObjectType, known_version: u64) -> Result<Option<Listing>> {
        if !self.supports(kind).await? {
            return Ok(Some(Listing { objects: Vec::new(), version: 0 }));
        }
        let list = self.0.call(host_service::LIST, &ListObjectsRequest { r#type: kind.into(), known_version }).await?;
        let changed = list.version == 0 || list.version != known_version;
        Ok(changed.then_some(Listing { objects: list.objects, version: list.version }))
    }

    async fn get(&self, project: &str, kind: ObjectType, id: &str) -> Result<Option<Object>> {
        let request = ObjectRef { r#type: kind.into(), id: id.to_owned() };
        let found = unless_gone(self.0.in_project(project).call(host_service::GET, &request).await)?;
        Ok(found.filter(|object| object.kind() == kind))
    }

    async fn create(&self, project: &str, object: &Object) -> Result<Object> {
        self.0.in_project(project).call(host_service::CREATE, object).await
    }

    async fn update(&self, project: &str, _: &Object, new: &Object) -> Result<Object> {
        self.0.in_project(project).call(host_service::UPDATE, new).await
    }

    async fn delete(&self, project: &str, kind: ObjectType, id: &str) -> Result<()> {
        let request = ObjectRef { r#type: kind.into(), id: id.to_owned() };
        unless_gone(self.0.in_project(project).call(host_service::DELETE, &request).await).map(drop)
    }

    async fn add_rules(&self, project: &str, group_id: &str, rules: &[SecurityRule]) -> Result<Object> {
        let request = AddRulesRequest { group_id: group_id.to_owned(), rules: rules.to_vec() };
        self.0.in_project(project).call(host_service::ADD_RULES, &request).await
    }

    async fn remove_rules(&self, project: &str, group_id: &str, rule_ids: &[String]) -> Result<Object> {
        let request = RemoveRulesRequest { group_id: group_id.to_owned(), rule_ids: rule_ids.to_vec() };
        self.0.in_project(project).call(host_service::REMOVE_RULES, &request).await
    }

    async fn findings(&self) -> Result<Vec<Finding>> {
        Ok(self.0.call(system_service::DIAGNOSE, &DiagnoseRequest {}).await?.findings)
    }
}
