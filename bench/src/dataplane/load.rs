//! The loads, and what each costs the whole computer.

use std::io::{Read, Write};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use fairlead_tests::HostMachine;

use super::backend::BULK_PATH;

#[derive(Clone, Copy, PartialEq)]
pub enum Load {
    /// Over 64 connections that are kept alive.
    Requests,
    /// 64 at a time, with one request each.
    Connections,
    /// One request at a time.
    RoundTrips,
    /// Four downloads.
    Bulk,
}

pub struct Sample {
    pub rate: f64,
    /// Seconds of all cores' time for each.
    pub cpu: f64,
    pub failed: f64,
}

impl Load {
    pub const ALL: [Self; 4] = [Self::Requests, Self::Connections, Self::RoundTrips, Self::Bulk];

    pub fn title(self) -> (&'static str, &'static str) {
        match self {
            Self::Requests => ("requests", "/s"),
            Self::Connections => ("connections", "/s"),
            Self::RoundTrips => ("round trip", "/s"),
            Self::Bulk => ("bulk", "Gbit/s"),
        }
    }

    pub async fn run(self, client: &HostMachine, to: SocketAddr, time: Duration) -> Result<Sample> {
        let before = busy_seconds()?;
        let (count, seconds, failed) = match self {
            Self::Requests => wrk(client, to, time, &["--threads=2", "--connections=64"]).await?,
            Self::Connections => {
                wrk(client, to, time, &["--threads=2", "--connections=64", "--header=Connection: close"]).await?
            }
            Self::RoundTrips => wrk(client, to, time, &["--threads=1", "--connections=1"]).await?,
            Self::Bulk => {
                let downloads = (0..4)
                    .map(|_| client.clone())
                    .map(|client| tokio::task::spawn_blocking(move || download(&client, to, time)));
                let bytes: Result<f64> = futures::future::try_join_all(downloads).await?.into_iter().sum();
                (bytes? * 8e-9, time.as_secs_f64(), 0.0)
            }
        };
        Ok(Sample { rate: count / seconds, cpu: (busy_seconds()? - before) / count, failed })
    }
}

/// Requests, seconds and failures.
async fn wrk(client: &HostMachine, to: SocketAddr, time: Duration, flags: &[&str]) -> Result<(f64, f64, f64)> {
    let (duration, url) = (format!("--duration={}s", time.as_secs()), format!("http://{to}/"));
    let report = client.output("wrk", &[flags, &[&duration, &url]].concat()).await?;
    let numbers = |marker: &str| {
        let words = report.lines().filter(|line| line.contains(marker)).flat_map(|line| line.split([' ', ',']));
        words.filter_map(|word| word.parse::<f64>().ok()).collect::<Vec<_>>()
    };
    let first = |marker| numbers(marker).first().copied().with_context(|| format!("wrk printed {report}"));
    let count = first("requests in")?;
    Ok((count, count / first("Requests/sec")?, numbers("Socket errors").iter().fold(0.0, |all, some| all + some)))
}

fn download(client: &HostMachine, to: SocketAddr, time: Duration) -> Result<f64> {
    let mut stream = client.enter(|| std::net::TcpStream::connect(to))?;
    stream.set_read_timeout(Some(time))?;
    stream.write_all(format!("{BULK_PATH}\r\n\r\n").as_bytes())?;
    let (started, mut buffer, mut bytes) = (Instant::now(), vec![0; 1 << 18], 0);
    while started.elapsed() < time {
        bytes += stream.read(&mut buffer)?;
    }
    Ok(bytes as f64)
}

/// User, nice, system, interrupt and softirq time, over all cores.
fn busy_seconds() -> Result<f64> {
    let stat = std::fs::read_to_string("/proc/stat")?;
    let ticks: Vec<f64> = stat.split_whitespace().skip(1).take(7).map(str::parse).collect::<Result<_, _>>()?;
    Ok([0, 1, 2, 5, 6].iter().map(|field| ticks[*field]).sum::<f64>() / 100.0)
}
