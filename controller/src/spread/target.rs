//! Reading the target's manifest, and checking the spec against it whenever either has changed.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use serde_json::Value;
use spread_core::{
    api::Subset,
    clock::Clock,
    objects::Pod,
    placement::{TargetView, TemplateFit, UnplacedPod},
    reconcile::CheckedTarget,
    spread::{Layout, Spread},
    validation::{check_target, template_of},
};
use spread_shared::cluster::{Client, Result};

use super::{scope::Scope, volumes::permitted};

/// How often the RuntimeClasses and claims that the template names are read again, since they are not
/// watched.
const RECHECK: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct TargetCache(Option<Known>);

struct Known {
    of: Versions,
    /// When to read again the other objects that the template names.
    until: Option<Instant>,
    checked: Arc<CheckedTarget>,
    /// Set if a sample pod's tolerations were read. It then has that pod's subset, or `None` for an
    /// unplaced pod.
    sample: Option<Option<usize>>,
}

#[derive(PartialEq)]
struct Versions {
    spread: i64,
    /// The target's UID and generation. `None` if the target does not exist.
    target: Option<(String, i64)>,
    /// The allow-list's path to the size of a target of this kind.
    replicas_path: Option<String>,
}

impl TargetCache {
    pub async fn check(&mut self, scope: &Scope<'_>) -> Result<Arc<CheckedTarget>> {
        let Scope { context, spread, layout, .. } = *scope;
        let (cluster, view) = (context.cluster(), scope.view());
        let of = Versions {
            spread: spread.generation,
            target: view.target.as_ref().map(|target| (target.uid.clone(), target.generation)),
            replicas_path: cluster
                .allow_list()
                .replicas_path(&layout.target.kind)
                .map(String::from),
        };
        let known = self.0.as_ref().filter(|known| known.of == of);
        let sample = known.and_then(|known| known.better_sample(scope, &view));
        if let Some(known) = known
            && sample.is_none()
            && !known.until.is_some_and(|at| scope.has_reached(at))
        {
            return Ok(known.checked.clone());
        }

        let manifest = match of.target {
            Some(_) => cluster.manifest(&spread.id.namespace, &layout.target).await?,
            None => None,
        };
        let sample = match sample {
            Some(pod) => {
                cluster.pod_manifest(pod).await?.map(|found| (found, scope.subset_of(pod)))
            }
            None => None,
        };
        let tolerating =
            sample.as_ref().map(|(pod, subset)| (pod, subset.map(|i| &layout.subsets[i])));
        let template =
            read_template(cluster, spread, layout, manifest.as_ref(), tolerating).await?;
        let until = template.can_change.then(|| scope.instant() + RECHECK);
        until.inspect(|at| scope.requeue_at(*at));
        let (suits, declared) =
            check_target(layout, manifest.as_ref(), of.replicas_path.as_deref());
        let suits = of.target.as_ref().map(|_| suits);
        let checked = Arc::new(CheckedTarget { suits, declared, template: Arc::new(template) });
        let sample = sample.map(|(_, subset)| subset);
        let known = self.0.insert(Known { of, until, checked, sample });
        if known.sample.is_none() && known.better_sample(scope, &view).is_some() {
            scope.requeue_with_backoff();
        }
        Ok(known.checked.clone())
    }
}

impl Known {
    /// A pod whose tolerations are worth reading. If only a taint keeps the template out of a subset,
    /// another webhook may add the toleration to each pod. A pod of that very subset shows that best.
    fn better_sample<'a>(&self, scope: &Scope<'_>, view: &'a TargetView) -> Option<&'a Pod> {
        let tainted = self.checked.template.tainted(scope.context.store.read().all_nodes());
        let is_tainted = |subset: Option<usize>| subset.is_some_and(|i| tainted.contains(&i));
        if tainted.is_empty() || self.sample.is_some_and(is_tainted) {
            return None;
        }
        let newest = |pod: &&Pod| (is_tainted(scope.subset_of(pod)), pod.created);
        let best = view.pods().filter(|pod| pod.is_active()).max_by_key(newest);
        best.filter(|pod| self.sample.is_none() || is_tainted(scope.subset_of(pod)))
    }
}

/// `sample` is one of the target's pods with its subset, if that has been read.
pub async fn read_template(
    cluster: &Client,
    spread: &Spread,
    layout: &Layout,
    target: Option<&Value>,
    sample: Option<(&Value, Option<&Subset>)>,
) -> Result<TemplateFit> {
    let template = target.and_then(template_of).unwrap_or(&Value::Null);
    let mut pod = UnplacedPod::new(template);
    if let Some((sample, subset)) = sample {
        pod = pod.with_tolerations_of(sample, subset);
    }
    let classes = permitted(cluster.runtime_classes(&pod.runtime_classes(layout)).await)?;
    let claims = permitted(cluster.claims(&spread.id.namespace, &pod.claims(layout)).await)?;
    let fit = TemplateFit::new(layout, template, pod.with_runtime_classes(classes), &claims);
    Ok(fit.with_times_of(target.unwrap_or(&Value::Null)))
}
