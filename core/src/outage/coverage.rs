//! Whether a namespace's new pods reach the webhook.

use std::collections::{BTreeMap, BTreeSet};

use kube_core::{Selector, SelectorExt};

use crate::{
    condition::Verdict,
    objects::{Labels, Namespace, Registration},
    scope::Scope,
};

/// The default knows of nothing in the way.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Coverage {
    /// Why no pod at all reaches it.
    outage: Option<String>,
    /// By namespace, why admission skips it.
    skipped: BTreeMap<String, String>,
    /// With the name of its configuration.
    scope: Option<(String, Scope)>,
    terminating: BTreeSet<String>,
    /// The namespaces that each of our configurations selects, with its name.
    selectors: Vec<(String, Selector)>,
}

impl Coverage {
    /// `registrations` is `None` until they have been listed. `failure` is what the API server
    /// says of its calls to the webhook, while they fail.
    pub fn new<'a>(
        registrations: Option<&[&Registration]>,
        namespaces: impl Iterator<Item = &'a Namespace>,
        failure: Option<&str>,
    ) -> Self {
        let mut ours = Vec::new();
        for registration in registrations.into_iter().flatten() {
            let selector = registration.namespaces.clone().map(Selector::try_from);
            ours.extend(selector.map(|selector| (registration, selector.unwrap_or_default())));
        }
        let outage = match (failure, &ours[..]) {
            (Some(failure), _) => Some(format!("The API server cannot call the webhook: {failure}")),
            (None, []) if registrations.is_some() => Some(
                "No MutatingWebhookConfiguration sends pods to the webhook; helm upgrade restores it"
                    .into(),
            ),
            (None, [(Registration { id, mismatch: Some(field), .. }, _)]) => Some(format!(
                "The API server cannot call the webhook for pods: that entry of \
                 MutatingWebhookConfiguration {} has another {field} than the one that works",
                id.name
            )),
            _ => None,
        };
        let scope = match &ours[..] {
            [(only, _)] => only.scope.clone().map(|scope| (only.id.name.clone(), scope)),
            _ => None,
        };
        let namespaces: Vec<_> = namespaces.collect();
        let terminating = namespaces.iter().filter(|one| one.terminating);
        let terminating = terminating.map(|one| one.id.name.clone()).collect();
        let selectors: Vec<_> =
            ours.into_iter().map(|(one, selector)| (one.id.name.clone(), selector)).collect();
        let skipped = namespaces.into_iter().filter_map(|Namespace { id, labels, .. }| {
            Some((id.name.clone(), why_skipped(&selectors, &id.name, labels)?))
        });
        Self { skipped: skipped.collect(), outage, scope, terminating, selectors }
    }

    /// Why no pod at all is placed, if none is.
    pub fn outage(&self) -> Option<Verdict> {
        self.outage.as_ref().map(|why| Verdict::no("WebhookUnreachable", why))
    }

    /// Whether both make the same [exclusions](Self::exclusion).
    pub fn selects_like(&self, other: &Self) -> bool {
        self.selectors == other.selectors
    }

    /// Why a policy should leave a namespace with these labels alone. While nothing says which
    /// namespaces admission skips, that is any in which policies are not in use yet.
    pub fn exclusion(&self, namespace: &str, labels: &Labels, is_in_use: bool) -> Option<Verdict> {
        if self.selectors.is_empty() && !is_in_use {
            return Some(Verdict::no(
                "WebhookUnreachable",
                "No MutatingWebhookConfiguration is known to select it",
            ));
        }
        why_skipped(&self.selectors, namespace, labels)
            .map(|why| Verdict::no("NamespaceSkipped", why))
    }

    /// Whether the namespace is being deleted, and so admits nothing new.
    pub fn is_terminating(&self, namespace: &str) -> bool {
        self.terminating.contains(namespace)
    }

    /// Why a new pod of this namespace would not be placed.
    pub fn obstacle(&self, namespace: &str) -> Option<Verdict> {
        let skipped = self.skipped.get(namespace).map(|why| Verdict::no("NamespaceSkipped", why));
        skipped.or_else(|| self.outage()).or_else(|| {
            let (name, _) = self.scope.as_ref().filter(|(_, scope)| !scope.covers(namespace))?;
            let why = format!(
                "Admission skips namespace {namespace}, which the webhook has not added to \
                 MutatingWebhookConfiguration {name}. Read its log, or set webhook.scope to All"
            );
            Some(Verdict::no("NamespaceSkipped", why))
        })
    }
}

fn why_skipped(
    selectors: &[(String, Selector)],
    namespace: &str,
    labels: &Labels,
) -> Option<String> {
    let (configuration, selector) = selectors.first()?;
    if selectors.iter().any(|(_, selector)| selector.matches(labels)) {
        return None;
    }
    let unmet = selector.clone().into_iter().find(|part| !part.matches(labels))?;
    Some(format!(
        "Admission skips namespace {namespace}, so its pods start unplaced: \
         MutatingWebhookConfiguration {configuration} selects only those with {unmet}. Change the \
         chart's skipNamespaces or the namespace's labels, or move the workload"
    ))
}

/// What the probes of the webhook add up to. One may meet a replica that is just going, so it takes
/// two failures in a row to make an outage.
#[derive(Default)]
pub struct Probes {
    /// Its words stay until another cause has come twice in a row, since every status repeats them.
    pub failure: Option<String>,
    pub is_conclusive: bool,
    last: Option<String>,
}

impl Probes {
    /// Takes why a probe failed, if it did, and returns whether an outage has begun, changed or ended.
    pub fn note(&mut self, failure: Option<String>) -> bool {
        // Addresses and ports differ from one call to the next.
        let cause = |why: &String| why.replace(|c: char| c.is_ascii_hexdigit(), "");
        let last = std::mem::replace(&mut self.last, failure.clone());
        self.is_conclusive |= failure.is_none() || last.is_some();
        let has_changed = match [&self.failure, &last, &failure].map(|why| why.as_ref().map(cause))
        {
            [known, _, None] => known.is_some(),
            [None, last, Some(_)] => last.is_some(),
            [known, last, now] => now == last && now != known,
        };
        if has_changed {
            self.failure = failure;
        }
        has_changed
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;
    use crate::scope::Entry;

    fn obstacle(webhooks: Option<Value>, labels: Value, failure: Option<&str>) -> String {
        let registration = |webhooks| json!({"metadata": {"name": "ours"}, "webhooks": webhooks});
        let registration: Option<Registration> =
            webhooks.map(|all| from_value(registration(all)).unwrap());
        let namespace = from_value(json!({"metadata": {"name": "ns", "labels": labels}})).unwrap();
        let listed = Vec::from_iter(&registration);
        let listed = registration.is_some().then_some(&listed[..]);
        let found = Coverage::new(listed, [&namespace].into_iter(), failure).obstacle("ns");
        found.map(|why| format!("{}: {}", why.reason, why.message)).unwrap_or_default()
    }

    #[test]
    fn an_outage_takes_two_failed_probes_and_ends_with_one_answer() {
        let mut probes = Probes::default();
        let outcomes = [Some("a"), None, Some("b"), Some("c"), Some("d"), None];
        let changes =
            outcomes.map(|why| (probes.note(why.map(String::from)), probes.failure.clone()));
        let (calm, down) = ((false, None), Some("c".to_owned()));
        assert_eq!(
            changes,
            [calm.clone(), calm.clone(), calm, (true, down.clone()), (false, down), (true, None)]
        );
    }

    #[test]
    fn an_outages_words_change_with_its_cause_and_not_with_a_port() {
        let mut probes = Probes::default();
        let outcomes = ["refused :1", "refused :2", "refused :3", "no PEM", "no PEM"];
        assert_eq!(
            outcomes.map(|why| probes.note(Some(why.into()))),
            [false, true, false, false, true]
        );
        assert_eq!(probes.failure.unwrap(), "no PEM");
    }

    #[test]
    fn each_obstacle_is_named_and_none_is_guessed() {
        let selector =
            json!({"matchExpressions": [{"key": "control-plane", "operator": "DoesNotExist"}]});
        let pods = json!({"name": "create.pod.workloadspread.io", "namespaceSelector": selector, "clientConfig": {}});
        let probe =
            json!({"name": "probe.workloadspread.io", "clientConfig": {"caBundle": "UEVN"}});
        let skipped = json!({"control-plane": "x"});
        let mut narrowed = json!({"webhooks": [pods]});
        narrowed =
            Entry::Create.patch(&narrowed, Some(&Scope::default())).unwrap()["webhooks"].take();
        assert_eq!(obstacle(Some(json!([pods])), json!({}), None), "");
        assert_eq!(obstacle(None, skipped.clone(), None), "");
        for (webhooks, labels, failure, expected) in [
            (json!([pods]), skipped, Some("refused"), "selects only those with !control-plane"),
            (json!([pods]), json!({}), Some("refused"), "cannot call the webhook: refused"),
            (json!([]), json!({}), None, "WebhookUnreachable: No MutatingWebhookConfiguration"),
            (json!([pods, probe]), json!({}), None, "ours has another caBundle"),
            (narrowed, json!({}), None, "NamespaceSkipped: Admission skips namespace ns, which"),
        ] {
            let found = obstacle(Some(webhooks), labels, failure);
            assert!(found.contains(expected), "{found}");
        }
    }
}
