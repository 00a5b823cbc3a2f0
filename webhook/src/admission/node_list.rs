//! The nodes, for the warnings on a spread.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use spread_core::objects::Node;
use spread_shared::cluster::{Client, Query, Result};
use tokio::time::sleep;

/// A list of at least this many nodes is reused for a while, because one GitOps sync may apply
/// hundreds of spreads.
const COSTLY: usize = 250;
const LIFETIME: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct NodeList(Arc<Mutex<Option<Nodes>>>);

type Nodes = Arc<[Node]>;

impl NodeList {
    /// `None` if the cluster has no nodes yet, since no warning about nodes would then be meaningful.
    pub async fn get(&self, cluster: &Client) -> Result<Option<Nodes>> {
        if let Some(nodes) = self.0.lock().clone() {
            return Ok(Some(nodes));
        }
        let nodes =
            Some(Nodes::from(cluster.list(&Query::nodes()).await?)).filter(|all| !all.is_empty());
        if nodes.as_ref().is_some_and(|nodes| nodes.len() >= COSTLY) {
            let kept = self.0.clone();
            kept.lock().clone_from(&nodes);
            tokio::spawn(async move {
                sleep(LIFETIME).await;
                kept.lock().take();
            });
        }
        Ok(nodes)
    }
}
