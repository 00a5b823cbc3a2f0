//! The values of a step's variables.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::{
    ForEach, Hook, Step,
    template::{Syntax, render},
};
use crate::{json::entries, objects::Endpoint};

/// What earlier steps have found, by name.
pub type Captures = BTreeMap<String, String>;

/// What a call is about. Its `pod` need not be the pod that is called.
#[derive(Clone, Copy)]
pub struct HookContext<'a> {
    pub hook: &'a Hook,
    pub pod: &'a Endpoint,
    pub unit: &'a str,
    /// The ready pods that are staying.
    pub peers: &'a [Endpoint],
    pub cluster_domain: &'a str,
}

impl HookContext<'_> {
    pub fn variable(&self, name: &str) -> Result<Value, String> {
        match name {
            "member" => self.member(self.pod),
            "peers" => self.peers.iter().map(|peer| self.member(peer)).collect(),
            _ => self.of_pod(
                self.pod,
                name,
                "pod.name, pod.ip, pod.fqdn, pod.owner, unit, member or peers",
            ),
        }
    }

    pub fn member(&self, pod: &Endpoint) -> Result<Value, String> {
        let template = self.hook.member.as_deref().unwrap_or("${pod.name}");
        let variables =
            |name: &str| self.of_pod(pod, name, "pod.name, pod.ip, pod.fqdn, pod.owner, or unit");
        render(template, Syntax::Text, &variables).map(Value::String)
    }

    /// If there is no variable of this `name`, the error lists the `known` ones.
    fn of_pod(&self, pod: &Endpoint, name: &str, known: &str) -> Result<Value, String> {
        let value = match name {
            "pod.name" => Some(pod.id.name.clone()),
            "pod.ip" => pod.ip.map(|ip| ip.to_string()),
            "pod.fqdn" => pod.fqdn(self.cluster_domain),
            "pod.owner" => Some(pod.owner.as_ref().map_or("", |owner| &owner.target.name).into()),
            "unit" => Some(self.unit.into()),
            _ => {
                return Err(format!("${{{name}}} is no variable; use {known}"));
            }
        };
        value.map(|value| json!(value)).ok_or_else(|| format!("pod {} has no address", pod.id.name))
    }
}

/// Whether any step names `${peers}`. If none does, the peers need not be listed.
pub fn uses_peers(steps: &[Step]) -> bool {
    json!(steps).to_string().contains("${peers}")
}

/// Whether the steps tell a pod of a parameter that was removed. They do not if they only send each
/// changed parameter.
pub(crate) fn passes_on_removals(steps: &[Step]) -> bool {
    let has = |each| steps.iter().any(|step| step.for_each == Some(each));
    let text = json!(steps).to_string();
    !has(ForEach::Changed)
        || has(ForEach::Removed)
        || text.contains("${changes}")
        || text.contains("${config}")
        || uses_file(steps)
}

/// Whether any step sends a ConfigSync's whole file.
pub(crate) fn uses_file(steps: &[Step]) -> bool {
    json!(steps).to_string().contains("${file}")
}

/// Whether any step names a key of the `authSecret`.
pub fn uses_secret(steps: &[Step]) -> bool {
    json!(steps).to_string().contains("${secret.")
}

/// One run of a step.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Round<'a> {
    /// Under `forEach`, the parameter's key. A parameter that was removed has no `value`.
    pub key: Option<&'a str>,
    value: Option<&'a Value>,
}

impl<'a> Round<'a> {
    /// The runs of a step. `changes` is the value of `${changes}`.
    pub fn all(step: &Step, changes: &'a Value) -> Vec<Self> {
        let Some(each) = step.for_each else { return vec![Self::default()] };
        let due =
            entries(changes).filter(|(_, value)| value.is_null() == (each == ForEach::Removed));
        due.map(|(key, value)| Self {
            key: Some(key),
            value: Some(value).filter(|value| !value.is_null()),
        })
        .collect()
    }

    /// The value of `${key}`, `${value}` or `${capture.NAME}`. Returns `None` for any other name.
    pub fn variable(&self, name: &str, captures: &Captures) -> Option<Result<Value, String>> {
        let (found, missing) = match name {
            "key" => (self.key.map(Value::from), "${key} needs forEach".into()),
            "value" => (self.value.cloned(), "${value} needs forEach: Changed".into()),
            _ => {
                let name = name.strip_prefix("capture.")?;
                (
                    captures.get(name).map(|text| json!(text)),
                    format!("no earlier step captures {name:?}"),
                )
            }
        };
        Some(found.ok_or(missing))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_step_runs_once_or_for_each_parameter_that_is_changed_or_removed() {
        let changes = json!({"a": "1", "b": null, "c": ""});
        let keys = |for_each| {
            Vec::from_iter(
                Round::all(&Step { for_each, ..Step::default() }, &changes)
                    .iter()
                    .map(|round| round.key),
            )
        };
        assert_eq!(keys(None), [None]);
        assert_eq!(keys(Some(ForEach::Changed)), [Some("a"), Some("c")]);
        assert_eq!(keys(Some(ForEach::Removed)), [Some("b")]);
    }

    #[test]
    fn peers_are_named_as_members() {
        let hook = Hook { member: Some("mq@${pod.fqdn}".into()), ..Hook::default() };
        let manifest = |spec| json!({"metadata": {"namespace": "ns"}, "spec": spec, "status": {"podIP": "10.0.0.1"}});
        let [pod, peer] = [json!({}), json!({"hostname": "mq-0", "subdomain": "mq"})]
            .map(|spec| serde_json::from_value(manifest(spec)).unwrap());
        let about =
            HookContext { hook: &hook, pod: &pod, unit: "", peers: &[peer], cluster_domain: "k8s" };
        assert_eq!(
            ["member", "peers"].map(|name| about.variable(name).unwrap()),
            [json!("mq@10-0-0-1.ns.pod.k8s"), json!(["mq@mq-0.mq.ns.svc.k8s"])]
        );
    }
}
