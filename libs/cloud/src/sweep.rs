//! The background work on each shelf: noticing what others changed, and removing creates that landed too late.

use std::sync::Arc;
use std::time::Duration;

use fairlead_proto::Result;
use fairlead_proto::internal::{Claim, ClaimSpec, Object, ObjectType};
use fairlead_store::View;
use futures::future::join_all;
use futures::{FutureExt, TryFutureExt};
use tokio::time::{Instant, sleep, timeout};

use crate::claim::{self, Verdict};
use crate::object::is_busy;
use crate::shelf::Shelf;
use crate::{Clouds, noun, object_topic};

/// How long a create of unknown outcome is watched for. What lands later is only reported.
const DOUBT: Duration = Duration::from_secs(24 * 3600);
/// The shortest pause between looks at a building server. Pauses grow with the time that it has taken.
const CLOSE_WATCH: Duration = Duration::from_millis(150);
/// The same for a create that may land late. A cloud that times out is in no state for many listings.
const DOUBT_WATCH: Duration = Duration::from_secs(2);
/// The pause is also this many times as long as the last listing took, so that the watch eases off a slow cloud.
const REST: u32 = 20;
/// More building servers than this are cheaper to list than to ask for one by one.
const FEW: usize = 6;

/// Starts the shelves that have claims. No pass may ever ask for one whose owners are all gone.
pub(crate) async fn watch_claimed(clouds: Clouds) {
    loop {
        let view = clouds.0.store.view();
        for cloud in clouds.names() {
            for kind in clouds.0.owned.iter().filter(|kind| claim::any_for(&view, &cloud, **kind)) {
                clouds.shelf(&cloud, *kind);
            }
        }
        sleep(Duration::from_secs(2)).await;
    }
}

pub(crate) async fn tend(shelf: Arc<Shelf>, refresh: Duration) {
    let (mut listed, mut stirred, mut failing) = (Instant::now(), Instant::now(), false);
    let mut cost = Duration::ZERO;
    loop {
        let view = shelf.clouds.0.store.view();
        // A create that is merely under way is no reason to list.
        let doubts = claim::in_doubt(&view, &shelf.cloud, shelf.kind);
        let youngest = doubts.into_iter().filter(|it| !claim::is_pending(it)).map(claim::age).min();
        let period = period(youngest, cost, refresh);
        let busy = busy(&shelf, &view);
        drop(view);

        let watch = if busy.is_empty() { DOUBT_WATCH } else { (stirred.elapsed() / 8).max(CLOSE_WATCH) };
        let pause = watch.min(period.saturating_sub(listed.elapsed()));
        if !pause.is_zero() && timeout(pause, shelf.stirred.notified()).await.is_ok() {
            stirred = Instant::now();
            continue;
        }
        let outcome = if listed.elapsed() >= period || busy.len() > FEW {
            let began = Instant::now();
            let listing = shelf.list_since(began).inspect(|_| cost = began.elapsed());
            let swept = listing.and_then(|()| sweep(&shelf)).await;
            listed = Instant::now();
            swept
        } else if busy.is_empty() {
            continue;
        } else {
            join_all(busy.iter().map(|(project, object)| poll(&shelf, project, object))).await.into_iter().collect()
        };
        if let (Err(error), false) = (&outcome, failing) {
            tracing::warn!(cloud = shelf.cloud, %error, "cannot look after the {}s", noun(shelf.kind));
        }
        failing = outcome.is_err();
    }
}

/// The pause between listings. `doubt` is the age of the youngest create that may yet land.
fn period(doubt: Option<Duration>, cost: Duration, refresh: Duration) -> Duration {
    doubt.map_or(refresh, |age| (age / 2).max(DOUBT_WATCH).max(cost * REST).min(refresh))
}

/// The objects that this replica's resources are waiting for, with their projects.
fn busy(shelf: &Shelf, view: &View) -> Vec<(String, Arc<Object>)> {
    let awaited = |object: &Arc<Object>| {
        let claim = &view.linked::<Claim>(&object_topic(&shelf.cloud, &object.id)).next()?.spec;
        let ours = !claim.released && shelf.clouds.0.store.leases(&claim::owner(claim));
        ours.then(|| (claim.owner_project.clone(), object.clone()))
    };
    match shelf.kind {
        ObjectType::Server => shelf.inventory().objects().filter(|it| is_busy(it)).filter_map(awaited).collect(),
        _ => Vec::new(),
    }
}

async fn poll(shelf: &Shelf, project: &str, known: &Arc<Object>) -> Result<()> {
    if shelf.fetch(project, &known.id).await?.as_ref() != Some(known) {
        shelf.announce(&known.id);
    }
    Ok(())
}

async fn sweep(shelf: &Shelf) -> Result<()> {
    let store = &shelf.clouds.0.store;
    let view = store.view();
    let doubts = claim::in_doubt(&view, &shelf.cloud, shelf.kind);
    if doubts.is_empty() || view.is_paused() {
        return Ok(());
    }

    let marked: Vec<_> = shelf.inventory().objects().filter(|it| it.mark.is_some()).cloned().collect();
    let mut surplus = Vec::new();
    for object in marked {
        match verdict(shelf, &view, &object).filter(|(claim, _)| store.leases(&claim::owner(claim))) {
            Some((claim, Verdict::Surplus)) => surplus.push(remove(shelf, claim, object)),
            Some((claim, Verdict::Owned)) if claim.id != object.id => store.waker().wake(&claim::owner(&claim)),
            _ => {}
        }
    }
    if !surplus.is_empty() {
        return join_all(surplus).await.into_iter().collect();
    }

    let expired = |claim: &ClaimSpec| claim::age(claim) > DOUBT && !claim::is_pending(claim);
    for old in doubts.into_iter().filter(|it| expired(it) && store.leases(&claim::owner(it))) {
        let old = old.clone();
        let forget = move |tx: &mut fairlead_store::Tx<'_>| {
            if claim::get(tx.view(), &old.owner_uid, &old.slot).is_some_and(|it| it.spec == old) {
                claim::save(tx, ClaimSpec { doubts: 0, ..old.clone() });
            }
            Ok(())
        };
        store.write(forget).await?;
    }
    Ok(())
}

fn verdict(shelf: &Shelf, view: &View, object: &Object) -> Option<(ClaimSpec, Verdict)> {
    let mark = shelf.clouds.mark(object)?;
    let claim = claim::get(view, &mark.owner, &mark.slot).filter(|it| it.spec.cloud == shelf.cloud)?;
    Some((claim.spec.clone(), claim::judge(&claim.spec, object, mark)))
}

/// Checks everything afresh first: the object may have been let go since, or the service paused.
async fn remove(shelf: &Shelf, claim: ClaimSpec, object: Arc<Object>) -> Result<()> {
    let view = shelf.clouds.0.store.latest_view().await?;
    let Some(object) = shelf.fetch(&claim.owner_project, &object.id).await? else { return Ok(()) };
    if !view.is_paused() && matches!(verdict(shelf, &view, &object), Some((_, Verdict::Surplus))) {
        shelf.delete(&claim.owner_project, &object.id).await?;
        tracing::info!(cloud = shelf.cloud, id = object.id, "deleted a surplus {}", noun(shelf.kind));
        shelf.clouds.0.store.waker().wake(&claim::owner(&claim));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slow_cloud_is_watched_less_closely_but_never_less_than_asked() {
        let seconds = Duration::from_secs_f64;
        for (doubt, cost, expected) in [
            (None, 0.05, 30.0),
            (Some(0.0), 0.05, 2.0),
            (Some(10.0), 0.05, 5.0),
            (Some(10.0), 1.0, 20.0),
            (Some(10.0), 90.0, 30.0),
        ] {
            assert_eq!(period(doubt.map(seconds), seconds(cost), seconds(30.0)), seconds(expected));
        }
    }
}
