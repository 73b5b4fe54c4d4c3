//! One check of one endpoint.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use fairlead_proto::balancing::MAX_WEIGHT;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpSocket;
use tokio::time::timeout;

use crate::config::{Check, Target};
use crate::{kernel, proxy};

const MAX_HEAD_BYTES: usize = 16 << 10;

/// A pass has the weight that the endpoint asked for, if it did.
pub type Outcome = Result<Option<u32>, Failure>;

#[derive(Clone, Debug, PartialEq)]
pub struct Failure {
    pub reason: String,
    /// Something answered, so the network works.
    pub(super) answered: bool,
}

#[derive(Clone, Eq, Hash, PartialEq)]
pub struct Probe {
    pub target: Target,
    pub check: Arc<Check>,
}

impl Probe {
    pub fn new(mut target: Target, check: &Arc<Check>) -> Self {
        target.address.set_port(check.port.unwrap_or(target.address.port()));
        Self { target, check: check.clone() }
    }

    pub async fn run(&self) -> Outcome {
        let port = self.target.address.port();
        let (reason, answered) = match timeout(self.check.timeout, self.ask()).await {
            Ok(Ok(weight)) => return Ok(weight),
            Err(_) => (format!("no answer from port {port} within {:?}", self.check.timeout), false),
            Ok(Err(error)) => match error.kind() {
                io::ErrorKind::ConnectionRefused => (format!("connection refused on port {port}"), true),
                io::ErrorKind::HostUnreachable => ("the address does not answer".to_owned(), false),
                io::ErrorKind::NetworkUnreachable => ("its network has no route to it".to_owned(), true),
                _ => (format!("port {port}: {error}"), true),
            },
        };
        Err(Failure { reason, answered })
    }

    async fn ask(&self) -> io::Result<Option<u32>> {
        let socket = kernel::socket_towards(self.target)?;
        // With the handshake's last ACK held back, a reset ends the check before the server has accepted it.
        socket.set_tcp_quickack(false)?;
        if self.check.http_path.is_none() {
            socket.set_linger(Some(Duration::ZERO))?;
        }
        let mut stream = TcpSocket::from_std_stream(socket.into()).connect(self.target.address).await?;
        let Some(path) = &self.check.http_path else { return Ok(None) };

        let host: SocketAddr = self.target.address;
        let mut request = match self.check.proxy {
            Some(version) => proxy::header(version, stream.local_addr()?, host),
            None => Vec::new(),
        };
        let get = format!("GET {path} HTTP/1.1\r\nHost: {host}\r\nUser-Agent: fairlead\r\nConnection: close\r\n\r\n");
        request.extend(get.bytes());
        stream.write_all(&request).await?;
        let mut head = Vec::with_capacity(1024);
        while head.len() < MAX_HEAD_BYTES && stream.read_buf(&mut head).await? > 0 {
            if let Some(weight) = judge(&head, self.check.weight_header.as_deref())? {
                return Ok(weight);
            }
        }
        Err(io::Error::other("no whole HTTP answer"))
    }
}

/// None until the head is complete, then the weight that it asks for.
fn judge(head: &[u8], weight_header: Option<&str>) -> io::Result<Option<Option<u32>>> {
    let mut headers = [httparse::EMPTY_HEADER; 128];
    let mut response = httparse::Response::new(&mut headers);
    if response.parse(head).map_err(|_| io::Error::other("the answer is not HTTP"))?.is_partial() {
        return Ok(None);
    }
    if let Some(code @ (..200 | 300..)) = response.code {
        return Err(io::Error::other(format!("HTTP status {code}")));
    }
    let header = weight_header.and_then(|name| response.headers.iter().find(|it| it.name.eq_ignore_ascii_case(name)));
    let weight = header.and_then(|header| str::from_utf8(header.value).ok()?.trim().parse::<u32>().ok());
    Ok(Some(weight.map(|weight| weight.min(MAX_WEIGHT))))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_answer_is_judged_by_its_status_and_weighed_by_its_header() {
        let judge = |head: &str| judge(head.as_bytes(), Some("X-Weight")).map_err(|error| error.to_string());
        assert_eq!(judge("HTTP/1.1 200 OK\r\nx-weight: 4"), Ok(None));
        assert_eq!(judge("HTTP/1.1 200 OK\r\nx-weight: 4\r\n\r\n"), Ok(Some(Some(4))));
        assert_eq!(judge("HTTP/1.0 204 \r\nX-Weight: 9000\r\n\r\n"), Ok(Some(Some(MAX_WEIGHT))));
        assert_eq!(judge("HTTP/1.1 200 OK\r\nX-Weight: many\r\n\r\n"), Ok(Some(None)));
        assert_eq!(judge("HTTP/1.1 503 No\r\n\r\n"), Err("HTTP status 503".to_owned()));
        assert_eq!(judge("SSH-2.0\r\n"), Err("the answer is not HTTP".to_owned()));
    }
}
