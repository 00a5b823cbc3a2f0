//! `--check`: waiting until an installation works, for `helm install` and `helm test`.
//!
//! Ready pods are not enough. The API server must also have the CRD, the webhook configurations,
//! their `caBundle` and a route to the Service, and each of those takes a moment of its own.

use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use spread_core::{api::marks, messages, objects::Id};
use spread_shared::cluster::{Client, Error, Query, Result, Write};
use tokio::time::{Instant, sleep};

use crate::{
    coverage,
    lease::{self, holder},
};

/// How many rounds must pass in a row. Each has its own connection, and may meet another API server.
const ROUNDS: u32 = 5;
const PAUSE: Duration = Duration::from_millis(300);

pub async fn run(lease: &str, patience: Duration) -> anyhow::Result<()> {
    let deadline = Instant::now() + patience;
    let (mut passed, mut first_lease, mut last_said) = (0, None, String::new());
    while passed < ROUNDS {
        let client = Client::connect().await.context("cannot reach a cluster; set KUBECONFIG")?;
        let leader = check_leader(&client, lease, &mut first_lease);
        match check_admission(&client).await.and(leader.await) {
            Ok(()) => passed += 1,
            Err(why) if Instant::now() >= deadline => return Err(why),
            Err(why) => {
                passed = 0;
                let why = format!("{why:#}");
                if why != last_said {
                    tracing::info!(why, "waiting");
                    last_said = why;
                }
            }
        }
        sleep(PAUSE).await;
    }
    tracing::info!("spreads can be applied");
    Ok(())
}

/// An API server that calls no webhook admits everything, so only our refusal proves a call.
async fn check_admission(client: &Client) -> anyhow::Result<()> {
    let expect_refusal = |outcome: Result, webhook: &str| match outcome {
        Err(Error::Refused(why)) if messages::is_denial_by_our_webhook(&why) => Ok(()),
        Ok(()) => Err(anyhow!("the API server has no {webhook} of ours; helm upgrade restores it")),
        Err(Error::NotFound) => Err(anyhow!("the cluster has no WorkloadSpread CRD")),
        Err(error) => Err(anyhow!("cannot try the webhook: {error}")),
    };
    let probe = coverage::probe(client, marks::PROBE_TO_REFUSE).await;
    expect_refusal(probe, "MutatingWebhookConfiguration")?;
    expect_refusal(apply_spread(client, -1).await, "ValidatingWebhookConfiguration")?;
    apply_spread(client, 1).await.context("a valid spread cannot be applied")
}

async fn apply_spread(client: &Client, max_replicas: i32) -> Result {
    let spread = json!({
        "apiVersion": "apps.kruise.io/v1alpha1",
        "kind": "WorkloadSpread",
        "metadata": {"generateName": "check-"},
        "spec": {
            "targetRef": {"apiVersion": "apps/v1", "kind": "Deployment", "name": "check"},
            "subsets": [{"name": "any", "maxReplicas": max_replicas}],
        },
    });
    let spreads = Query::spreads(&client.namespace());
    client.write::<IgnoredAny>(&spreads, Write::TryCreate(spread)).await.map(drop)
}

/// A dead leader's name stays on its Lease. So a leader counts as alive only once the Lease differs
/// from the `first` version that this check saw.
async fn check_leader(
    client: &Client,
    name: &str,
    first: &mut Option<Value>,
) -> anyhow::Result<()> {
    if name.is_empty() {
        return Ok(());
    }
    let id = Id::new(client.namespace(), name);
    let lease =
        lease::read(client, &id).await.with_context(|| format!("cannot read the Lease {id}"))?;
    let lease = lease.unwrap_or_default();
    if *first.get_or_insert_with(|| lease["spec"].clone()) == lease["spec"] {
        bail!("no controller renews the Lease {id}");
    }
    ensure!(!holder(&lease).is_empty(), "no controller holds the Lease {id}");
    Ok(())
}
