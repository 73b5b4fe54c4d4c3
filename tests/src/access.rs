//! Tenants, REST calls and the admin port.

use fairlead_proto::v1::{IssueTokenRequest, Project, ProjectSpec, TokenSpec, token_service};
use fairlead_rpc::tls::Dialer;
use fairlead_rpc::{Channel, Client};
use http_body_util::{BodyExt, Full};
use serde_json::Value;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tonic::body::Body;

use crate::Stack;

/// An HTTP reply.
#[derive(Debug)]
pub struct Answer {
    pub status: u16,
    pub body: String,
}

impl Answer {
    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap_or_else(|error| panic!("{self:?} is no JSON: {error}"))
    }
}

impl Stack {
    /// Creates or changes a project, with the host cloud.
    pub async fn project(&self, name: &str, spec: ProjectSpec) {
        let project = Project::new(name, ProjectSpec { clouds: vec!["host".to_owned()], ..spec });
        self.client.apply(project).await.expect("the project is accepted");
    }

    /// The secret of a new token, which is named after its role.
    pub async fn issue(&self, project: &str, role: &str) -> String {
        self.issue_as(project, role, TokenSpec { role: role.to_owned(), expire_time: None }).await
    }

    pub async fn issue_as(&self, project: &str, name: &str, spec: TokenSpec) -> String {
        let request = IssueTokenRequest { name: name.to_owned(), spec: Some(spec), replace: false };
        self.client.in_project(project).call(token_service::ISSUE, &request).await.expect("a token is issued").secret
    }

    /// A connection of its own to one gateway, with no token if that is empty.
    pub fn dial(&self, gateway: &str, token: &str) -> Client {
        let ca = self.secrets().ca_pem().expect("the stack has a CA").into_bytes();
        let client = Client::new(Channel::new(&self.address(gateway), Dialer::trusting(ca, None).expect("a CA")));
        if token.is_empty() { client } else { client.with_token(token).expect("a token") }
    }

    /// Sends `line`, such as `GET /v1/projects`, and returns when the reply begins.
    pub async fn rest_stream(&self, token: &str, line: &str, body: &str) -> http::Response<Body> {
        let (method, path) = line.split_once(' ').expect("a method and a path");
        let mut request = http::Request::builder().method(method).uri(path);
        if !token.is_empty() {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        let body = Body::new(Full::<prost::bytes::Bytes>::from(body.to_owned()));
        let response = self.client.channel().send(request.body(body).expect("a request")).await;
        response.expect("the gateway answers").map(Body::new)
    }

    pub async fn rest(&self, token: &str, line: &str, body: &str) -> Answer {
        let (head, body) = self.rest_stream(token, line, body).await.into_parts();
        let body = body.collect().await.expect("the reply is whole").to_bytes();
        Answer { status: head.status.as_u16(), body: String::from_utf8_lossy(&body).into_owned() }
    }

    /// A GET on a process's admin port.
    pub async fn admin(&self, process: &str, path: &str) -> anyhow::Result<Answer> {
        let (mut stream, mut reply) = (TcpStream::connect(self.admin_address(process)).await?, String::new());
        stream.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).await?;
        stream.read_to_string(&mut reply).await?;
        let (head, body) = reply.split_once("\r\n\r\n").unwrap_or_default();
        Ok(Answer { status: head.split(' ').nth(1).unwrap_or_default().parse()?, body: body.to_owned() })
    }

    /// The sum of a metric's series whose labels have `containing` in them.
    pub async fn metric(&self, process: &str, name: &str, containing: &str) -> f64 {
        let page = self.admin(process, "/metrics").await.expect("the process has metrics").body;
        samples(&page).filter(|it| it.0 == name && it.1.contains(containing)).map(|it| it.2).sum()
    }
}

/// The name, labels and value of each series on a metrics page.
pub fn samples(page: &str) -> impl Iterator<Item = (&str, &str, f64)> {
    page.lines().filter(|line| !line.starts_with('#')).filter_map(|line| {
        let (series, value) = line.rsplit_once(' ')?;
        let (name, labels) = series.split_once('{').unwrap_or((series, ""));
        Some((name, labels, value.parse().ok()?))
    })
}
