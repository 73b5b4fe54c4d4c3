//! Calls for those who know a kind only from the descriptors.

use std::collections::HashMap;
use std::time::Duration;

use async_stream::try_stream;
use fairlead_proto::v1::{WatchEvent, WatchRequest};
use fairlead_proto::{AnyResource, KindInfo, Result};
use futures::StreamExt;

use crate::{Client, Replies};

impl Client {
    /// All pages.
    pub async fn list_any(&self, kind: &'static KindInfo, selector: &str) -> Result<Vec<AnyResource>> {
        self.pages(kind.list().path, selector).await
    }

    /// A watch that outlives its connections. After a break it gives only what changed meanwhile.
    pub fn follow(&self, kind: &'static KindInfo, request: WatchRequest) -> Replies<(WatchEvent, AnyResource)> {
        let client = self.clone();
        Box::pin(try_stream! {
            let (mut known, mut connected) = (HashMap::<String, AnyResource>::new(), false);
            loop {
                let mut events = match client.stream(kind.watch(), &request).await {
                    Err(error) if connected && error.is_transient() => futures::stream::empty().boxed(),
                    events => events?,
                };
                connected = true;
                let mut before = std::mem::take(&mut known);
                while let Some(event) = events.next().await {
                    let event = match event {
                        Err(error) if error.is_transient() || error.reason == "SlowWatcher" => break,
                        event => event?,
                    };
                    let (event, resource) = (event.event(), event.resource.unwrap_or_default());
                    match event {
                        WatchEvent::Put => {
                            known.insert(resource.metadata.uid.clone(), resource.clone());
                            if before.remove(&resource.metadata.uid).as_ref() == Some(&resource) {
                                continue;
                            }
                        }
                        WatchEvent::Delete => _ = known.remove(&resource.metadata.uid),
                        _ => for (_, gone) in before.drain() {
                            yield (WatchEvent::Delete, gone);
                        },
                    }
                    yield (event, resource);
                }
                known.extend(before);
                tokio::time::sleep(Duration::from_millis(250)).await;
            }
        })
    }
}
