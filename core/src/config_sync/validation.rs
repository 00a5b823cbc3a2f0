use kube_core::Selector;
use serde_json::json;

use super::{Canary, Config, ConfigSync};
use crate::{
    api::marks,
    hook,
    validation::{self, Extension, Findings, check_count, check_name},
};

const MAX_RESTART_KEYS: usize = 100;

impl Extension for ConfigSync {
    fn check(&self, found: &mut Findings) {
        let (spec, wrong) = (&self.spec, &mut found.errors);
        if !self.metadata.name.as_deref().is_none_or(marks::is_label_value) {
            let message = "must have at most 63 characters, since it goes into a label";
            wrong.add("metadata.name", message);
        }
        check_name("spec.configMap", &spec.config_map, wrong);
        validation::check_label_selector(&spec.selector, "spec.selector", wrong);
        match Selector::try_from(spec.selector.clone()) {
            Ok(selector) if selector.selects_all() => {
                wrong.add("spec.selector", "is empty, and would select every pod; name a label")
            }
            Ok(selector) if selector.to_string().contains(marks::CONFIG_PREFIX) => {
                wrong.add("spec.selector", "must not name a version label, which each call clears")
            }
            Ok(_) => {}
            Err(error) => wrong.add("spec.selector", error.0),
        }
        if spec.restart_keys.len() > MAX_RESTART_KEYS {
            wrong.add("spec.restartKeys", format!("must list at most {MAX_RESTART_KEYS} keys"));
        }
        let Canary { pods, hold_seconds } = spec.canary.unwrap_or_default();
        if pods.is_some_and(|pods| pods < 1) {
            wrong.add("spec.canary.pods", "must be 1 or more");
        }
        check_count("spec.canary.holdSeconds", hold_seconds, wrong);
        if spec.file.as_ref().is_some_and(|file| file.key.is_empty()) {
            wrong.add("spec.file.key", "must name a key of the ConfigMap");
        }
        if spec.on_restart_keys.is_some() && spec.restart_keys.is_empty() {
            found.warnings.add("spec.onRestartKeys", "has no effect without restartKeys");
        }
        let variables = |name: &str| {
            let sample = name.strip_prefix("config.").map(|key| (key.into(), "1".into()));
            Config::new("", sample.into_iter().collect(), &spec.restart_keys)
                .variable(name, &json!({}))
        };
        hook::validation::check(&spec.hook, &[], "spec.hook", &variables, found);
    }
}
