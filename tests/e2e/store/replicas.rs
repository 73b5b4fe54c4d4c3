//! Several replicas of one store. Some run inside the test, where one can be stopped between planning a write and making it.

use std::sync::{Mutex, mpsc};

use anyhow::Context;
use fairlead_proto::Result;
use fairlead_proto::v1::{Network, NetworkSpec};
use fairlead_store::{Key, Next, Reconciler, Store, StoreArgs, Stored, Task};
use fairlead_tests::addresses::{from_pool, import, pool};
use fairlead_tests::{Stack, eventually};
use futures::future::join_all;
use sqlx::{Connection, PgConnection};
use tokio::sync::oneshot;

struct Networks;

impl Stored for Networks {
    type Kind = Network;
}

async fn open(database: &str) -> Store {
    let args = StoreArgs { database: database.to_owned() };
    Store::builder("trial").stores::<Networks>().open(&args).await.unwrap().0
}

async fn create(store: &Store, name: String) -> i64 {
    let network = Network::new(name, NetworkSpec::default()).in_project("dev");
    store.write(move |tx| Ok(tx.put(network.clone()).metadata.revision)).await.unwrap()
}

#[tokio::test]
async fn replicas_that_start_together_migrate_once_and_share_the_leases() {
    let stack = Stack::start().await;
    let stores = join_all((0..5).map(|_| open(stack.database_url()))).await;
    let mut revisions = join_all(stores.iter().zip(0..).map(|(store, it)| create(store, format!("n{it}")))).await;
    revisions.sort_unstable();
    assert_eq!(revisions, [2, 3, 4, 5, 6], "the first revision records the database, once");
    assert_eq!(stack.sql("SELECT count(*) FROM trial.leases").await.ok(), "64\n");

    let keys: Vec<_> = (0..200).map(|it| Key::new::<Network>("dev", &it.to_string())).collect();
    eventually("each has a part, and no two the same", async || {
        anyhow::ensure!(stores.iter().all(|store| keys.iter().any(|key| store.leases(key))));
        anyhow::ensure!(keys.iter().all(|key| stores.iter().filter(|store| store.leases(key)).count() == 1));
        Ok(())
    })
    .await;
    stack.assert_clean().await;
}

/// Says that it has frozen, waits to be thawed, and gives the outcome of its write.
type Freeze = (oneshot::Sender<()>, mpsc::Receiver<()>, oneshot::Sender<Result<()>>);

/// Writes its name into each Network's status. With a `Freeze`, its first pass blocks its thread before that.
struct Signer(&'static str, Mutex<Option<Freeze>>);

impl Reconciler for Signer {
    type Kind = Network;

    async fn reconcile(&self, task: &Task<Network>) -> Result<Next> {
        let (name, freeze) = (self.0, self.1.lock().unwrap().take());
        let sign = task.update_status(move |status, _| status.id = name.to_owned());
        let Some((frozen, thaw, outcome)) = freeze else { return sign.await.map(|()| Next::Done) };
        frozen.send(()).unwrap();
        _ = thaw.recv();
        _ = outcome.send(sign.await);
        Ok(Next::Done)
    }

    async fn clean_up(&self, _: &Task<Network>) -> Result<Next> {
        Ok(Next::Done)
    }
}

#[tokio::test]
async fn a_lease_holder_that_was_frozen_cannot_write() {
    let stack = Stack::start().await;
    let (frozen, thaw, outcome, end) =
        (oneshot::channel(), mpsc::channel(), oneshot::channel(), oneshot::channel::<()>());
    let database = stack.database_url().to_owned();
    let first = async move {
        let store = open(&database).await;
        create(&store, "a".into()).await;
        store.reconcile(Signer("first", Mutex::new(Some((frozen.0, thaw.1, outcome.0)))));
        _ = end.1.await;
    };
    std::thread::spawn(|| tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(first));
    frozen.1.await.unwrap();

    // Ages its heartbeat instead of waiting, and holds back its next, so that it still believes in its lease.
    let mut database = PgConnection::connect(stack.database_url()).await.unwrap();
    let silence = "BEGIN; UPDATE trial.replicas SET seen = seen - interval '1 minute'; COMMIT;
                   BEGIN; SELECT FROM trial.replicas FOR UPDATE";
    sqlx::raw_sql(silence).execute(&mut database).await.unwrap();
    let second = open(stack.database_url()).await;
    second.reconcile(Signer("second", Mutex::default()));
    let signature = async || second.latest_view().await.unwrap().get::<Network>("dev", "a").unwrap().status.id.clone();
    eventually("the second takes over", async || (signature().await == "second").then_some(()).context("not yet"))
        .await;

    thaw.0.send(()).unwrap();
    assert_eq!(outcome.1.await.unwrap().unwrap_err().message, "another replica took over Network/dev/a");
    assert_eq!(signature().await, "second");
    stack.assert_clean().await;
}

#[tokio::test]
async fn a_replica_that_has_fallen_behind_the_log_reads_everything_again() {
    let stack = Stack::builder().replicas(2).start().await;
    let [one, other] = ["ipam", "ipam-2"].map(|replica| stack.direct(replica).in_project("dev"));
    // Many batches are caught up with page by page. Once they are trimmed, only a reload helps.
    for (trim, cidr) in [(false, "10.0.0.0/24"), (true, "10.0.1.0/24")] {
        stack.freeze("ipam-2");
        one.apply(pool("pool", &[(cidr, 0)])).await.unwrap();
        for index in 0..40 {
            one.apply(from_pool(format!("{trim}-{index}"), "pool")).await.unwrap();
        }
        if trim {
            stack
                .sql("DELETE FROM ipam.log WHERE last_revision < (SELECT max(last_revision) FROM ipam.log)")
                .await
                .ok();
        }
        stack.thaw("ipam-2");
        let next = other.apply(from_pool(format!("{trim}-next"), "pool")).await.unwrap();
        assert_eq!(next.status.cidrs, [cidr.replace("0/24", "40/32")]);
        assert_eq!(other.apply(import("late", &[cidr])).await.unwrap_err().reason, "Overlap");
    }
    stack.assert_clean().await;
}
