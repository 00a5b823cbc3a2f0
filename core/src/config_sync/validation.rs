use kube_core::Selector;
use serde_json::json;

use super::{Canary, Config, ConfigSync};
use crate::{
    api::marks,
    hook,
    spread::Violations,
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
                wrong.add("spec.selector", "must not name a version label, which no pod gets")
            }
            Ok(_) => {}
            Err(error) => wrong.add("spec.selector", error.0),
        }
        if spec.restart_keys.len() > MAX_RESTART_KEYS {
            wrong.add("spec.restartKeys", format!("must list at most {MAX_RESTART_KEYS} keys"));
        }
        let Canary { pods, hold_seconds } = spec.canary.unwrap_or_default();
        check_count("spec.canary.pods", pods, wrong);
        check_count("spec.canary.holdSeconds", hold_seconds, wrong);
        if spec.file.as_ref().is_some_and(|file| file.key.is_empty()) {
            wrong.add("spec.file.key", "must name a key of the ConfigMap");
        }
        let variables = |name: &str| {
            let sample = name.strip_prefix("config.").map(|key| (key.into(), "1".into()));
            let config = Config::new("", sample.into_iter().collect(), &spec.restart_keys);
            let config = if spec.file.is_some() { config.with_file("1".into()) } else { config };
            config.variable(name, &json!({}))
        };
        hook::validation::check(&spec.hook, &[], "spec.hook", &variables, found);
    }

    fn check_new(&self, previous: Option<&Self>, wrong: &mut Violations) {
        let stored = previous.map_or(&[][..], |previous| &previous.spec.hook.steps);
        hook::validation::check_new("spec.hook.steps", &self.spec.hook.steps, stored, wrong);
    }
}
