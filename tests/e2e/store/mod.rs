//! The resource model that all kinds share. AddressPool stands for the cached kinds, and Allocation for the others.

mod replicas;
mod watch;

use fairlead_proto::v1::{AddressPool, Allocation, DeleteRequest, DeleteResponse, ListRequest, Outcome};
use fairlead_proto::{ApplyRequest, Code, Kind, ListResponse, Spec, Unary};
use fairlead_rpc::Client;
use fairlead_tests::Stack;
use fairlead_tests::addresses::{import, pool};
use futures::future::{join_all, try_join_all};

/// A kind of which any number can be applied, each with a name and an address made from its number.
trait Sample: Kind {
    fn sample(number: usize) -> Self;

    fn with(mut self, key: &str, value: impl ToString) -> Self {
        self.parts_mut().metadata.labels.insert(key.to_owned(), value.to_string());
        self
    }
}

fn name(number: usize) -> String {
    format!("n{number:04}")
}

impl Sample for AddressPool {
    fn sample(number: usize) -> Self {
        pool(&name(number), &[(&format!("fd00::{number}"), 0)])
    }
}

impl Sample for Allocation {
    fn sample(number: usize) -> Self {
        import(name(number), &[&format!("fd01::{number}")])
    }
}

async fn page<K: Kind>(
    client: &Client,
    selector: &str,
    size: u32,
    token: &str,
) -> fairlead_proto::Result<ListResponse<K>> {
    let request = ListRequest { selector: selector.to_owned(), page_size: size, page_token: token.to_owned() };
    client.call(Unary::new(K::Spec::PATHS.list), &request).await
}

fn names<K: Kind>(items: &[K]) -> Vec<&str> {
    items.iter().map(Kind::name).collect()
}

#[tokio::test]
async fn lists_page_by_key_and_take_selectors() {
    async fn check<K: Sample>(stack: &Stack) {
        let client = &stack.client;
        try_join_all((0..10).map(|it| client.apply(K::sample(it).with("n", it).with("odd", it % 2)))).await.unwrap();
        // A project whose name starts with ours.
        stack.direct("ipam").in_project("dev-2").apply(K::sample(3)).await.unwrap();

        let first = page::<K>(client, "odd=1", 2, "").await.unwrap();
        assert_eq!(names(&first.items), ["n0001", "n0003"]);
        for gone in ["n0001", "n0003", "n0004"] {
            client.delete::<K>(gone, "").await.unwrap();
        }
        let rest = page::<K>(client, "odd=1", 3, &first.next_page_token).await.unwrap();
        assert_eq!((names(&rest.items), rest.next_page_token.as_str()), (vec!["n0005", "n0007", "n0009"], ""));

        for (selector, count) in [("", 7), ("n>5,odd!=1", 2), ("n in (0,1,2)", 2), ("!n", 0)] {
            assert_eq!(client.list::<K>(selector).await.unwrap().len(), count, "{selector}");
        }
        assert_eq!(stack.direct("ipam").list::<K>("").await.unwrap().len(), 8);
        assert_eq!(page::<K>(client, "n in (", 1, "").await.unwrap_err().field, "selector");
        let foreign = format!("{}/dev-2/a", K::KIND);
        assert_eq!(page::<K>(client, "", 1, &foreign).await.unwrap_err().field, "pageToken");
    }
    let stack = Stack::start().await;
    tokio::join!(check::<AddressPool>(&stack), check::<Allocation>(&stack));
    stack.assert_clean().await;
}

#[tokio::test]
async fn etags_and_owners_guard_writes_on_any_replica() {
    async fn check<K: Sample>(client: &Client) {
        let edited = |etag: &str, owner: &str, value: usize| {
            let mut resource = K::sample(0).with("value", value);
            let metadata = &mut resource.parts_mut().metadata;
            (metadata.etag, metadata.owner) = (etag.to_owned(), owner.to_owned());
            resource
        };
        let outcome = async |resource, validate_only| {
            let reply = client.apply_request::<K>(&ApplyRequest { resource, validate_only }).await;
            reply.map(|reply| reply.outcome()).map_err(|error| error.reason)
        };
        assert_eq!(outcome(edited("7", "me", 0), false).await, Err("NotFound".into()));
        assert_eq!(outcome(edited("", "fairlead:lbm", 0), false).await, Err("Forbidden".into()));
        assert_eq!(outcome(edited("", "me", 0), true).await, Ok(Outcome::Created));
        assert_eq!(client.get::<K>(&name(0)).await.unwrap(), None);

        let first = client.apply(edited("", "me", 0)).await.unwrap();
        let (etag, uid) = (&first.metadata().etag, &first.metadata().uid);
        assert_eq!(client.apply(edited(etag, "me", 0)).await.unwrap(), first);
        for other in ["you", ""] {
            assert_eq!(outcome(edited("", other, 1), false).await, Err("OtherOwner".into()));
            assert_eq!(client.delete::<K>(&name(0), other).await.unwrap_err().reason, "OtherOwner");
        }
        let race = join_all((1..9).map(|value| outcome(edited(etag, "me", value), false))).await;
        assert_eq!(race.iter().filter(|it| **it == Ok(Outcome::Configured)).count(), 1, "{race:?}");
        assert_eq!(race.iter().filter(|it| **it == Err("Stale".into())).count(), 7, "{race:?}");

        let delete = async |etag: &str, uid: &str| {
            let request = DeleteRequest { name: name(0), etag: etag.to_owned(), uid: uid.to_owned(), owner: None };
            let reply = client.call(Unary::<_, DeleteResponse>::new(K::Spec::PATHS.delete), &request);
            reply.await.map(|reply| reply.gone).map_err(|error| error.code)
        };
        assert_eq!(delete(etag, "").await, Err(Code::Aborted));
        assert_eq!(delete("", uid).await, Ok(true));
        client.apply(edited("", "you", 0)).await.unwrap();
        assert_eq!(delete("", uid).await, Err(Code::Aborted), "a name that is used again has a new uid");
    }
    let stack = Stack::builder().replicas(2).start().await;
    check::<AddressPool>(&stack.client).await;
    check::<Allocation>(&stack.client).await;
    stack.assert_clean().await;
}
