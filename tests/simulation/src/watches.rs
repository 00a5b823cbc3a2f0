//! What the product's watches are told: late, coalesced, broken off, or nothing at all.

use std::{collections::BTreeSet, convert::Infallible, time::Duration};

use axum::body::Body;
use futures::stream;
use serde_json::{Value, json};
use spread_core::{objects::Version, timers::WATCH_TERM};
use tokio::time::{Instant, sleep, sleep_until, timeout_at};

use crate::{
    api::Call,
    etcd::{Change, PODS, name_of},
    world::{Guard, Shared},
};

/// How long a watch that is trusted stays silent, until its connection is given up.
const KEEPALIVE: Duration = Duration::from_secs(240);

struct Connection {
    world: Shared,
    plural: String,
    selects: Box<dyn Fn(&Value) -> bool + Send>,
    opened: Instant,
    version: Version,
}

pub fn open(world: Shared, call: &Call, opened: Instant) -> Body {
    let (plural, selects) = (call.plural.clone(), Box::new(call.selector()));
    let version = Version(call.params["resourceVersion"].parse().unwrap());
    let connection = Connection { world, plural, selects, opened, version };
    Body::from_stream(stream::unfold(connection, async |mut connection| {
        Some((Ok::<_, Infallible>(connection.next().await?), connection))
    }))
}

impl Connection {
    /// The next lines, or `None` at the end of the term.
    async fn next(&mut self) -> Option<String> {
        let changed = self.world.lock().watchers(&self.plural);
        let woken = changed.notified();
        let has_news = !self.world.lock().stored.since(&self.plural, self.version).is_empty();
        let is_over = !has_news && timeout_at(self.opened + WATCH_TERM, woken).await.is_err();
        let (lag, is_silent) = {
            let mut world = self.world.lock();
            (world.delay(2_000) + world.round_trip / 2, world.silenced >= Some(self.opened))
        };
        if is_silent {
            return self.keep_silent().await;
        }
        sleep(lag).await;

        let mut world = self.world.lock();
        // An API server that stops ends its watches in good order.
        if is_over || !world.is_up_since(self.opened) {
            return None;
        }
        if world.fault(40) {
            return Some(line("ERROR", json!({"code": 410, "message": "too old"})));
        }
        let mut batch = world.stored.since(&self.plural, self.version).to_vec();
        if world.fault(3) {
            let mut seen = BTreeSet::new();
            batch.reverse();
            batch.retain(|change| seen.insert(name_of(&change.object.manifest).to_owned()));
            batch.reverse();
        }
        self.version = batch.last().map_or(self.version, |change| change.version);
        batch.retain(|change| (self.selects)(&change.object.manifest));
        let is_hasty = world.guard == Guard::HastyReadiness && self.plural == PODS;
        let lines: String = batch.iter().map(|change| report(change, is_hasty)).collect();
        Some(if lines.is_empty() { self.bookmark() } else { lines })
    }

    async fn keep_silent(&mut self) -> Option<String> {
        let end = self.opened + KEEPALIVE;
        let is_trusted = self.world.lock().guard == Guard::TrustedWatches;
        sleep_until(if is_trusted { Instant::now() + WATCH_TERM } else { end }).await;
        (Instant::now() < end).then(|| self.bookmark())
    }

    fn bookmark(&self) -> String {
        line("BOOKMARK", json!({"metadata": {"resourceVersion": self.version.to_string()}}))
    }
}

fn report(Change { object, is_deletion, .. }: &Change, is_hasty: bool) -> String {
    let type_ = if *is_deletion { "DELETED" } else { "MODIFIED" };
    if is_hasty && object.manifest["spec"]["nodeName"].is_string() {
        let mut pod = object.manifest.clone();
        let since = &pod["metadata"]["creationTimestamp"];
        pod["status"]["conditions"] =
            json!([{"type": "Ready", "status": "True", "lastTransitionTime": since}]);
        return line(type_, pod);
    }
    line(type_, &object.text)
}

fn line(type_: &str, object: impl std::fmt::Display) -> String {
    format!("{{\"type\":\"{type_}\",\"object\":{object}}}\n")
}
