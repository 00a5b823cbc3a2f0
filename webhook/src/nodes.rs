//! The nodes, for telling which subsets can reach a volume.
//!
//! They are watched from the first pod on whose volume is tied to some of them, and not before.

use std::{
    collections::BTreeMap,
    sync::{Arc, OnceLock},
};

use futures::{StreamExt, stream::BoxStream};
use spread_shared::{cluster::Event, objects::Node};
use tokio::sync::watch;

/// By name.
type Known = BTreeMap<String, Arc<Node>>;

#[derive(Default)]
pub struct Nodes(OnceLock<watch::Receiver<Option<Known>>>);

impl Nodes {
    /// Returns once they have been listed. `watch` is called the first time only.
    pub async fn all(
        &self,
        watch: impl FnOnce() -> BoxStream<'static, Event<Node>>,
    ) -> Vec<Arc<Node>> {
        let start = || {
            let (sender, receiver) = watch::channel(None);
            tokio::spawn(follow(watch(), sender));
            receiver
        };
        let mut known = self.0.get_or_init(start).clone();
        let known = known.wait_for(Option::is_some).await;
        known.iter().flat_map(|known| known.iter().flat_map(Known::values)).cloned().collect()
    }
}

async fn follow(mut events: BoxStream<'static, Event<Node>>, known: watch::Sender<Option<Known>>) {
    // The last list serves until the next is complete.
    let mut listing = None;
    while let Some(event) = events.next().await {
        known.send_modify(|known| match (event, listing.as_mut().or(known.as_mut())) {
            (Event::ListStarted, _) => listing = Some(Known::new()),
            (Event::ListEnded, _) => *known = listing.take(),
            (Event::Applied(node), Some(nodes)) => {
                nodes.insert(node.id.name.clone(), Arc::new(node));
            }
            (Event::Deleted(node), Some(nodes)) => {
                nodes.remove(&node.id.name);
            }
            (_, None) => {}
        });
    }
}
