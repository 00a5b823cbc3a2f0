//! Restarting pods through their owner, by an annotation of its template.

use std::{collections::BTreeSet, sync::Arc};

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube_core::{Selector, SelectorExt};
use serde::Deserialize;
use serde_json::{Value, json};

use super::Config;
use crate::{api::marks, objects::Endpoint};

/// Of one ConfigSync.
#[derive(Clone, Debug)]
pub struct Restart {
    annotation: String,
}

impl Restart {
    pub fn new(sync: &str) -> Self {
        Self { annotation: format!("{}{sync}", marks::RESTART_PREFIX) }
    }

    /// The last restart that the pod's template had been given when the pod was made.
    pub fn of<'a>(&self, pod: &'a Endpoint) -> Option<&'a str> {
        pod.annotations.get(&self.annotation).map(String::as_str)
    }

    /// Why an owner does not replace its pods when its template changes, if it does not.
    pub fn obstacle(owner: &Value) -> Option<&'static str> {
        let (spec, strategy) = (&owner["spec"], &owner["spec"]["updateStrategy"]);
        let is_a_grids = !owner["metadata"]["labels"][marks::GRID].is_null();
        if spec["paused"] == true {
            Some("its Deployment is paused")
        } else if strategy["type"] == "OnDelete" && !is_a_grids {
            Some("its owner has the strategy OnDelete")
        } else if strategy["rollingUpdate"]["partition"].as_u64() > Some(0) {
            Some("its StatefulSet has a partition")
        } else {
            None
        }
    }

    /// The patch that makes an owner replace a `stale` pod. `None` if it has been told since it made that one.
    ///
    /// After a revert, older pods have the right keys again. The owner then returns to their template, and spares them.
    pub fn patch(
        &self,
        owner: &Value,
        stale: &Endpoint,
        (config, pods): (&Config, &[Arc<Endpoint>]),
        now: Timestamp,
    ) -> Option<Value> {
        let told = owner["spec"]["template"]["metadata"]["annotations"][&self.annotation].as_str();
        let selector =
            Selector::try_from(LabelSelector::deserialize(&owner["spec"]["selector"]).ok()?)
                .ok()?;
        let own = pods.iter().filter(|pod| selector.matches(&pod.labels));
        let is_right = |restart: &Option<&str>| {
            own.clone()
                .filter(|pod| self.of(pod) == *restart)
                .all(|pod| config.stale_keys(pod).is_empty())
        };
        let earlier = BTreeSet::from_iter(own.clone().map(|pod| self.of(pod)))
            .into_iter()
            .filter(|restart| *restart < told)
            .rfind(is_right);
        let restart = earlier.map_or_else(|| json!(format!("{now:.3}")), |earlier| json!(earlier));
        let template = json!({"metadata": {"annotations": {&self.annotation: restart}}});
        let metadata = json!({"resourceVersion": owner["metadata"]["resourceVersion"]});
        (told == self.of(stale))
            .then(|| json!({"metadata": metadata, "spec": {"template": template}}))
    }
}
